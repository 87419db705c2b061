#include "tests/rows/host_twin.h"

#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/substitute.h>
#include <dlfcn.h>
#include <ucontext.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "kernels/gpu/cuda_source.h"

namespace pipewright::testing {
namespace {

// The text below declares this again.
struct Thread {
  unsigned index, block, threads;
  void (*wait)();
};
using Entry = void(const Thread*, const void* argument);

constexpr std::string_view kCudaOnHost = R"(
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
extern "C" float sqrtf(float), expf(float), logf(float), tanhf(float), erff(float), sinf(float), cosf(float),
    fmaxf(float, float);
struct Thread { unsigned index, block, threads; void (*wait)(); };
struct Dim { unsigned x; };
static const Thread* thread_now;
#define threadIdx Dim{thread_now->index}
#define blockIdx Dim{thread_now->block}
#define blockDim Dim{thread_now->threads}
static float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float float_of_half(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
static unsigned short half_of_float(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
static void __syncthreads() { thread_now->wait(); }
static float __shfl_xor_sync(unsigned members, float x, int distance) {
  static float offered[1024];
  const unsigned me = thread_now->index, other = me ^ distance;
  if (!(members >> me % 32 & members >> other % 32 & 1)) __builtin_trap();
  offered[me] = x;
  thread_now->wait();
  x = offered[other];
  thread_now->wait();
  return x;
}
)";

constexpr std::string_view kWrapper = R"(
#define row_program row_program_$0
namespace twin_$0 { $1 }
extern "C" void twin_$0_entry(const Thread* thread, const void* argument) {
  thread_now = thread;
  twin_$0::row_program(*(const twin_$0::Arguments*)argument);
}
#undef row_program
)";

class Block {
 public:
  static void run(Entry* entry, const kernels::gpu::CudaSource::Grid& grid, unsigned index, bool takes_turns) {
    static Block block;
    block.entry_ = entry;
    block.argument_ = grid.argument.data();
    block.thread_ = {0, index, grid.threads, [] { swapcontext(&block.contexts_[block.thread_.index], &block.home_); }};
    unsigned& turn = block.thread_.index;
    if (!takes_turns) {
      for (; turn < grid.threads; ++turn) entry(&block.thread_, block.argument_);
      return;
    }
    block.has_ended_.assign(grid.threads, false);
    for (unsigned i = 0; i < grid.threads; ++i) {
      getcontext(&block.contexts_[i]);
      block.contexts_[i].uc_stack = {.ss_sp = &block.stacks_[i * kStack], .ss_size = kStack};
      block.contexts_[i].uc_link = &block.home_;
      makecontext(
          &block.contexts_[i],
          [] {
            block.entry_(&block.thread_, block.argument_);
            block.has_ended_[block.thread_.index] = true;
          },
          0);
    }
    while (std::ranges::count(block.has_ended_, false) > 0) {
      for (turn = 0; turn < grid.threads; ++turn) {
        if (!block.has_ended_[turn]) swapcontext(&block.home_, &block.contexts_[turn]);
      }
    }
  }

 private:
  static constexpr size_t kMostThreads = 512;
  static constexpr size_t kStack = 128 << 10;

  Entry* entry_ = nullptr;
  const void* argument_ = nullptr;
  Thread thread_{};
  ucontext_t home_{};
  std::vector<ucontext_t> contexts_{kMostThreads};
  std::vector<char> stacks_ = std::vector<char>(kMostThreads * kStack);
  std::vector<bool> has_ended_;
};

}  // namespace

HostTwins::HostTwins(const std::set<std::string>& texts) {
  std::string folder = std::filesystem::temp_directory_path() / "pipewright-twins-XXXXXX";
  ABSL_CHECK(mkdtemp(folder.data()) != nullptr);
  std::ofstream source(folder + "/twins.cc");
  source << kCudaOnHost;
  for (int index = 0; const std::string& text : texts) source << absl::Substitute(kWrapper, index++, text);
  source.close();
  const std::string command =
      absl::Substitute("cd '$0' && '$1' -std=c++20 -w -shared -fPIC twins.cc -o twins.so", folder, PIPEWRIGHT_COMPILER);
  ABSL_CHECK_EQ(std::system(command.c_str()), 0) << command;  // NOLINT(bugprone-command-processor)
  library_ = dlopen((folder + "/twins.so").c_str(), RTLD_NOW);
  ABSL_CHECK(library_ != nullptr) << dlerror();
  std::filesystem::remove_all(folder);
  for (int index = 0; const std::string& text : texts)
    kernels_[text] = dlsym(library_, absl::StrCat("twin_", index++, "_entry").c_str());
}

HostTwins::~HostTwins() { dlclose(library_); }

void HostTwins::run(const kernels::rows::Launch& launch) const {
  const kernels::gpu::CudaSource source(launch.program);
  const kernels::gpu::CudaSource::Grid grid = source.grid_for(launch);
  for (unsigned block = 0; block < grid.blocks; ++block)
    Block::run(reinterpret_cast<Entry*>(kernels_.at(source.text())), grid, block, launch.program.has_reduction());
}

}  // namespace pipewright::testing

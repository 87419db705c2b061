#include "engine/memory/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/env.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <limits>
#include <memory>

namespace pipewright {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;

std::atomic<int64_t> live_bytes = 0;
std::atomic<int64_t> peak_bytes = 0;

// A header sits right before a tensor's memory. Aligning by hand avoids the slivers that posix_memalign leaves in the
// heap.
struct Header {
  void* block;
  size_t bytes;
};

void release(void* data) {
  if (data == nullptr) return;
  const Header header = static_cast<Header*>(data)[-1];
  live_bytes.fetch_sub(static_cast<int64_t>(header.bytes), std::memory_order_relaxed);
  std::free(header.block);
}

// Only memory that is new to the heap needs the advice, and it is new where it lies beyond all that came before.
void ask_for_huge_pages(void* block, size_t bytes) {
  static std::atomic<uintptr_t> advised_end = 0;
  const auto address = reinterpret_cast<uintptr_t>(block);
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (bytes < kHugePage || (end <= advised_end && bytes < 8 * kHugePage)) return;
  advised_end = std::max<uintptr_t>(advised_end, end);
  const size_t skipped = -address % kHugePage;
  if (address + skipped < end) madvise(static_cast<char*>(block) + skipped, end - address - skipped, MADV_HUGEPAGE);
}

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, nullptr, release, at::kCPU};
    size_t room = bytes + sizeof(Header) + kAlignment;
    void* block = room > bytes ? std::malloc(room) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "out of memory: cannot allocate a tensor of ", bytes,
                     " bytes.");
    ask_for_huge_pages(block, room);
    void* data = static_cast<Header*>(block) + 1;
    room -= sizeof(Header);
    std::align(kAlignment, bytes, data, room);
    static_cast<Header*>(data)[-1] = {block, bytes};

    const auto size = static_cast<int64_t>(bytes);
    const int64_t live = live_bytes.fetch_add(size, std::memory_order_relaxed) + size;
    if (live > peak_bytes.load(std::memory_order_relaxed)) peak_bytes.store(live, std::memory_order_relaxed);
    return {data, data, release, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

void install_allocator() {
  const bool keep = c10::utils::check_env("PIPEWRIGHT_KEEP_ALLOCATOR").value_or(false);
  if (keep || c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  static auto* const allocator = new CountingAllocator;
  c10::SetCPUAllocator(allocator);
}

void release_free_memory() { malloc_trim(0); }

int64_t bytes_in_cpu_tensors() { return live_bytes; }
int64_t peak_of_cpu_tensors() { return peak_bytes; }
void reset_peak_of_cpu_tensors() { peak_bytes = live_bytes.load(); }

}  // namespace pipewright

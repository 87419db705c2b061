#include "kernels/gpu/cuda_source.h"

#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/substitute.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernels/cpu/dropout.h"
#include "kernels/gpu/cuda_prelude.h"

namespace pipewright::kernels::gpu {
namespace {

using absl::StrCat;
using absl::Substitute;
using rows::Instruction;
using rows::Op;
using rows::Port;

constexpr int kPack = 8;
constexpr int kWarp = 32;
constexpr int kLargestBlock = 512;
constexpr int kUsualBlock = 256;

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
bool is_summed(const Port& port) { return port.rows == Port::Rows::kOne; }
std::string_view type_of(const Port& port) {
  return std::array{"Float", "BFloat16", "Half"}[static_cast<int>(port.dtype)];
}

std::string_view formula_of(Op op) {
  // clang-format off
  switch (op) {
    case Op::kRoundToBFloat16: return "BFloat16::of($0).get()";
    case Op::kRoundToHalf: return "Half::of($0).get()";
    case Op::kSqrt: return "sqrtf($0)";
    case Op::kRsqrt: return "1 / sqrtf($0)";
    case Op::kExp: return "expf($0)";
    case Op::kLog: return "logf($0)";
    case Op::kTanh: return "tanhf($0)";
    case Op::kSigmoid: return "1 / (1 + expf(-$0))";
    case Op::kErf: return "erff($0)";
    case Op::kSin: return "sinf($0)";
    case Op::kCos: return "cosf($0)";
    case Op::kAdd: return "$0 + $1";
    case Op::kSub: return "$0 - $1";
    case Op::kMul: return "$0 * $1";
    case Op::kDiv: return "$0 / $1";
    case Op::kLess: return "$0 < $1";
    case Op::kLessOrEqual: return "$0 <= $1";
    case Op::kSelect: return "$0 != 0 ? $1 : $2";
    case Op::kLoad: case Op::kConstant: case Op::kMask: case Op::kStore: case Op::kSum: case Op::kLargest: break;
  }
  // clang-format on
  ABSL_CHECK(false) << rows::name_of(op) << " has no formula";
}

class Printer {
 public:
  Printer(const rows::Program& program, std::vector<int32_t>& literals) : program_(program), literals_(literals) {}

  std::string print(int64_t packs, int seeds) && {
    for (int index = 0; index < std::ssize(program_.code); ++index) print_instruction(index);
    constexpr std::string_view kSkip =
        "    if (a.is_live && !a.is_live[row]) {\n      Share fillers; EACH fillers[i] = a.filler;\n";
    return Substitute(R"(constexpr int kPacks = $0, kArrays = $1, kSeeds = $2, kLiterals = $3;
$4
extern "C" __global__ void __launch_bounds__($5) $6(const Arguments a) {
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, part = thread / (unsigned)a.team;
  if (part >= a.teams) return;
  const Member me{(int)(thread - part * a.team), (int)a.team};
$7  for (unsigned row = part; row < a.rows; row += a.teams) {
    const Position at(a, row);
$8  }
$9}
)",
                      packs, program_.inputs.size() + program_.outputs.size(), seeds, literals_.size(), kCudaPrelude,
                      kLargestBlock, kKernelName, before_, StrCat(kSkip, skipped_, "      continue;\n    }\n", loop_),
                      after_);
  }

 private:
  std::string integer(int32_t number) {
    auto found = std::ranges::find(literals_, number);
    if (found == literals_.end()) found = literals_.insert(found, number);
    return StrCat("a.literals[", found - literals_.begin(), "]");
  }
  std::string real(float number) { return StrCat("__uint_as_float(", integer(std::bit_cast<int32_t>(number)), ")"); }
  std::string element(int index) const {
    return index < 0 ? "" : StrCat("v", index, program_.code[index].width > 1 ? "[i]" : "");
  }

  std::string address(const Port& port, size_t array, int column) {
    return StrCat("at.in<", type_of(port), ">(a.arrays[", array, "])", column > 0 ? " + " + integer(column) : "");
  }

  void define(int index, std::string_view formula) {
    absl::SubstituteAndAppend(
        &loop_, program_.code[index].width > 1 ? "    Share v$0; EACH v$0[i] = $1;\n" : "    const float v$0 = $1;\n",
        index, formula);
  }

  void print_store(int index, const Instruction& store) {
    const Port& port = program_.outputs[store.slot];
    const size_t array = program_.inputs.size() + store.slot;
    const std::string x = element(store.operands()[0]);
    const std::string width = integer(store.width);
    if (!is_summed(port)) {
      absl::SubstituteAndAppend(&loop_, "    Share v$0; EACH v$0[i] = $1; me.store(v$0, $2, $3);\n", index, x,
                                address(port, array, store.column), width);
      absl::SubstituteAndAppend(&skipped_, "      me.store(fillers, $0, $1);\n", address(port, array, store.column),
                                width);
      return;
    }
    absl::SubstituteAndAppend(&before_, "  Share v$0 = {};\n", index);
    absl::SubstituteAndAppend(&loop_, "    EACH v$0[i] += $1;\n", index, x);
    const std::string stride = integer(port.width);
    absl::SubstituteAndAppend(&after_, "  me.store(v$0, (Float*)a.arrays[$1].data + (long long)part * $2 + $3, $4);\n",
                              index, array, stride, integer(store.column), width);
  }

  void print_instruction(int index) {
    const Instruction& one = program_.code[index];
    const auto [first, second, third] = one.operand_slots;
    if (one.op == Op::kLoad) {
      const std::string row = address(program_.inputs[one.slot], one.slot, one.column);
      if (one.width == 1) return define(index, StrCat("(", row, ")->get()"));
      absl::SubstituteAndAppend(&loop_, "    Share v$0; me.load(v$0, $1, $2);\n", index, row, integer(one.width));
    } else if (one.op == Op::kStore) {
      print_store(index, one);
    } else if (one.op == Op::kConstant) {
      define(index, real(one.number));
    } else if (one.op == Op::kMask) {
      const Dropout dropout{one.number};
      const std::array numbers{integer(one.column), integer(static_cast<int32_t>(dropout.threshold())),
                               real(dropout.scale())};
      define(index, Substitute("is_dropped(a.seeds[$0], row, $1$2, $3) ? 0 : $4", one.slot, numbers[0],
                               one.width > 1 ? " + me.column(i)" : "", numbers[1], numbers[2]));
    } else if (one.is_reduction()) {
      define(index,
             Substitute("me.reduce<$0>(v$1, $2)", one.op == Op::kSum, first, integer(program_.code[first].width)));
    } else {
      define(index, Substitute(formula_of(one.op), element(first), element(second), element(third)));
    }
  }

  const rows::Program& program_;
  std::vector<int32_t>& literals_;
  std::string before_;
  std::string skipped_;  // This is for a dead row.
  std::string loop_;
  std::string after_;
};

}  // namespace

CudaSource::CudaSource(const rows::Program& program) : team_(divide_up(program.widest(), kPack)) {
  int64_t packs = 1;
  // Without a reduction, the members of a team need not be in one block.
  if (program.has_reduction()) {
    ABSL_CHECK_LE(program.widest(), kWidestReduction);
    packs = divide_up(team_, kLargestBlock);
    team_ = divide_up(team_, packs);
    is_block_a_team_ = team_ > kWarp;
    team_ = is_block_a_team_ ? divide_up(team_, kWarp) * kWarp : std::bit_ceil<uint64_t>(team_);
  }
  for (const Instruction& one : program.code) seeds_ = std::max(seeds_, one.op == Op::kMask ? one.slot + 1 : 0);
  text_ = Printer(program, literals_).print(packs, seeds_);
}

CudaSource::Grid CudaSource::grid_for(const rows::Launch& launch) const {
  constexpr int64_t kMostThreads = int64_t{1} << 30;
  const int64_t teams = std::ranges::any_of(launch.program.outputs, is_summed)
                            ? launch.parts
                            : std::min(launch.rows(), kMostThreads / team_);
  const int64_t threads = is_block_a_team_ ? team_ : kUsualBlock;

  std::vector<int64_t> words(launch.sizes.begin(), launch.sizes.end());
  words.insert(words.end(), {launch.rows(), teams, team_, reinterpret_cast<intptr_t>(launch.is_live),
                             std::bit_cast<int64_t>(double{launch.filler})});
  for (const std::span<const rows::Array> arrays : {std::span<const rows::Array>(launch.inputs), {launch.outputs}}) {
    for (const auto& [data, strides] : arrays) {
      words.push_back(reinterpret_cast<intptr_t>(data));
      words.insert(words.end(), strides.begin(), strides.end());
    }
  }
  for (int seed = 0; seed < seeds_; ++seed) words.push_back(seed < std::ssize(launch.seeds) ? launch.seeds[seed] : 0);
  const size_t literals = words.size();
  words.resize(literals + divide_up(std::ssize(literals_), 2));
  std::memcpy(&words[literals], literals_.data(), literals_.size() * sizeof(int32_t));
  return {static_cast<unsigned>(divide_up(teams * team_, threads)), static_cast<unsigned>(threads), std::move(words)};
}

}  // namespace pipewright::kernels::gpu

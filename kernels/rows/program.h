// A row program says what to do with one row of each of some tensors. A row is all of the last axis.
//
// It is straight-line code in fp32, and each instruction gives one value: a run of columns, or a single number for the
// row. There are no slices or joins, since builder.h resolves them into the columns of loads and stores. An RMS norm of
// width 64 is:
//
//   %0[64] = load 0          %4 = div %2 %3           %8[64] = mul %0 %7
//   %1[64] = mul %0 %0       %5 = constant 1e-06      %9[64] = load 1
//   %2 = sum %1              %6 = add %4 %5           %10[64] = mul %8 %9
//   %3 = constant 64         %7 = rsqrt %6            %11[64] = store 0 %10
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace pipewright::kernels::rows {

enum class Op : uint8_t {
  kLoad,      // It reads input `slot`, from `column` on.
  kConstant,  // It is `number`.
  kMask,      // It gives the factors of a dropout with probability `number` and seed `slot`, from `column` on.
  kStore,     // It writes to output `slot`, from `column` on.
  kSum,
  kLargest,  // It has no derivative, and may miss a NaN. It serves to shift exponents.
  // The rest work on each element. An operand of width 1 stands for all columns.
  kRoundToBFloat16,
  kRoundToHalf,
  kSqrt,
  kRsqrt,
  kExp,
  kLog,
  kTanh,
  kSigmoid,
  kErf,
  kSin,
  kCos,
  kAdd,
  kSub,
  kMul,
  kDiv,
  kLess,  // A comparison gives 1 or 0.
  kLessOrEqual,
  kSelect,  // It gives the second operand where the first is not zero, and the third elsewhere.
};

std::string_view name_of(Op op);

struct Instruction {
  Op op;
  int width;
  std::array<int, 3> operand_slots{-1, -1, -1};
  int slot = 0;
  int column = 0;
  float number = 0;

  // These are the numbers of earlier instructions.
  std::span<const int> operands() const;
  std::span<int> operands();
  bool is_reduction() const { return op == Op::kSum || op == Op::kLargest; }

  // Numbers are compared by their bits, so that a NaN equals itself and -0 is not 0.
  auto fields() const { return std::tuple(op, width, operand_slots, slot, column, std::bit_cast<uint32_t>(number)); }
  bool operator==(const Instruction& other) const { return fields() == other.fields(); }
  template <class Hash>
  friend Hash AbslHashValue(Hash hash, const Instruction& instruction) {
    return Hash::combine(std::move(hash), instruction.fields());
  }
};

enum class Dtype : uint8_t { kFloat, kBFloat16, kHalf };
constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::kFloat ? 4 : 2; }

// A Port is one of a program's tensors.
struct Port {
  // This says how the tensor's rows belong to the program's.
  enum class Rows : uint8_t {
    kOwn,
    kRepeated,  // The tensor is broadcast along some leading axes, as a position embedding is.
    kOne,       // All share one row, as with a weight. Such an output is the sum of what is stored to it, in fp32.
  };
  Dtype dtype;
  int width;
  Rows rows = Rows::kOwn;

  bool operator==(const Port&) const = default;
};

struct Program {
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Instruction> code;

  bool reads(int input) const;
  bool has_reduction() const;
  int widest() const;
  std::string to_string() const;

  bool operator==(const Program&) const = default;
  template <class Hash>
  friend Hash AbslHashValue(Hash hash, const Program& program) {
    return Hash::combine(std::move(hash), program.code);
  }
};

}  // namespace pipewright::kernels::rows

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/row_interpreter.cc"
#include "kernels/cpu/row_interpreter.h"

#include <hwy/aligned_allocator.h>
#include <hwy/foreach_target.h>

#include <algorithm>

#include "kernels/cpu/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

using rows::Dtype;
using rows::Instruction;
using rows::Op;

constexpr int64_t kBlock = 1024;
constexpr hn::Rebind<uint16_t, decltype(kFloats)> kShorts;

// A Value is where an instruction's result lies, for the rows of a block.
struct Value {
  float* data;
  int64_t stride;
  bool is_number;  // Each row has one number, which stands for all its columns.

  float* row(int64_t index) const { return data + index * stride; }
};

// A Reader reads one row of an operand, with no branch on whether that is a number.
class Reader {
 public:
  Reader(const Value& value, int64_t row)
      : data_(value.is_number ? repeated_ : value.row(row)), offsets_(value.is_number ? 0 : -1) {
    hn::Store(all(*value.row(row)), kFloats, repeated_);
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  template <bool kWhole>
  HWY_INLINE Floats operator[](Place<kWhole> at) const {
    return Place<kWhole>{at.offset & offsets_, at.count}.load(data_);
  }

 private:
  HWY_ALIGN float repeated_[hn::MaxLanes(kFloats)];
  const float* data_;
  int64_t offsets_;
};

template <class Function, class... Readers>
HWY_INLINE void map_row(Function function, float* HWY_RESTRICT result, int64_t n, const Readers&... operands) {
  for_each_place(n, [&](auto at) HWY_ATTR { at.store(function(operands[at]...), result); });
}

// Where the operands' rows lie end to end, all rows are one loop.
template <class Function, class... Values>
HWY_NOINLINE HWY_FLATTEN void map(Function function, Value result, int64_t rows, int64_t n, Values... operands) {
  if (n == 1) ((operands.is_number = operands.stride == 0), ...);
  if (result.stride == n && ((operands.stride == (operands.is_number ? 0 : n)) && ...)) n *= std::exchange(rows, 1);
  for (int64_t row = 0; row < rows; ++row) map_row(function, result.row(row), n, Reader(operands, row)...);
}

// Short runs are summed on their own, which keeps rounding small, and lets the processor overlap them.
HWY_FLATTEN float sum_of(const float* x, int64_t n) {
  constexpr int64_t kRun = 128;
  Floats sum = all(0);
  for (int64_t first = 0; first < n; first += kRun) {
    Floats run = all(0);
    for_each_place(std::min(kRun, n - first), [&](auto at) HWY_ATTR { run = hn::Add(run, at.load(x + first)); });
    sum = hn::Add(sum, run);
  }
  return total(sum);
}

HWY_FLATTEN void widen(Dtype dtype, const uint16_t* from, float* to, int64_t n) {
  for_each_place(n, [&](auto at) HWY_ATTR {
    const Words bits = hn::PromoteTo(kWords, hn::LoadN(kShorts, from + at.offset, at.count));
    at.store(dtype == Dtype::kHalf ? half_of_bits(bits) : hn::BitCast(kFloats, hn::ShiftLeft<16>(bits)), to);
  });
}

HWY_FLATTEN void narrow(Dtype dtype, const Reader& from, uint16_t* to, int64_t n) {
  for_each_place(n, [&](auto at) HWY_ATTR {
    const Words bits = dtype == Dtype::kHalf ? bits_of_half(to_half(from[at]))
                                             : hn::ShiftRight<16>(hn::BitCast(kWords, to_bfloat16(from[at])));
    hn::StoreN(hn::DemoteTo(kShorts, bits), kShorts, to + at.offset, at.count);
  });
}

class Interpreter {
 public:
  explicit Interpreter(const rows::Launch& launch) : launch_(launch), values_(code_.size()) { assign_buffers(); }

  void run(int64_t part) {
    part_ = part;
    for (size_t slot = 0; slot < launch_.outputs.size(); ++slot) {
      if (is_summed(slot)) std::fill_n(sums(slot), program_.outputs[slot].width, 0);
    }
    const int64_t end = launch_.rows() * (part + 1) / launch_.parts;
    for (first_row_ = launch_.rows() * part / launch_.parts; first_row_ < end; first_row_ += rows_) {
      for (int64_t axis = rows::kMostAxes - 1, rest = first_row_; axis >= 0; rest /= launch_.sizes[axis--])
        position_[axis] = rest % launch_.sizes[axis];
      rows_ = std::min({most_rows_, end - first_row_, launch_.sizes.back() - position_.back()});
      const bool* flags = launch_.is_live != nullptr ? launch_.is_live + first_row_ : nullptr;
      if (flags != nullptr) rows_ = std::find(flags, flags + rows_, !*flags) - flags;
      for (first_column_ = 0; first_column_ < widest_; first_column_ += most_columns_) {
        for (size_t index = 0; index < code_.size(); ++index) flags == nullptr || *flags ? execute(index) : fill(index);
      }
    }
  }

 private:
  // A buffer is used again once its value has been read for the last time, so that few are in the cache.
  void assign_buffers() {
    std::vector<size_t> last_use(code_.size());
    for (size_t index = 0; index < code_.size(); ++index) {
      for (const int operand : code_[index].operands()) last_use[operand] = index;
    }
    const auto is_wide = [&](size_t index) { return code_[index].width > 1 && code_[index].op != Op::kStore; };
    std::vector<int64_t> unused;
    int64_t floats = 0;
    for (size_t index = 0; index < code_.size(); ++index) {
      if (is_wide(index) && !unused.empty()) {
        buffers_.push_back(unused.back());
        unused.pop_back();
      } else {
        buffers_.push_back(floats);
        floats += hwy::RoundUpTo(most_rows_ * (is_wide(index) ? most_columns_ : 1), 16);
      }
      for (const int operand : code_[index].operands()) {
        if (is_wide(operand) && last_use[operand] == index) unused.push_back(buffers_[operand]), last_use[operand] = 0;
      }
    }
    memory_ = hwy::AllocateAligned<float>(floats + 1);
    if (!memory_) throw std::bad_alloc();
  }

  bool is_summed(size_t slot) const { return program_.outputs[slot].rows == rows::Port::Rows::kOne; }
  float* sums(size_t slot) const {
    return static_cast<float*>(launch_.outputs[slot].data) + part_ * program_.outputs[slot].width;
  }
  int64_t column_of(const Instruction& one) const { return one.column + (one.width > 1 ? first_column_ : 0); }

  template <class Number>
  Number* address(const rows::Array& array, const Instruction& one, int64_t row = 0) const {
    int64_t offset = column_of(one) + row * array.strides.back();
    for (int axis = 0; axis < rows::kMostAxes; ++axis) offset += position_[axis] * array.strides[axis];
    return static_cast<Number*>(array.data) + offset;
  }

  void load(const Instruction& one, Value& y, int64_t n) const {
    const rows::Array& array = launch_.inputs[one.slot];
    const Dtype dtype = program_.inputs[one.slot].dtype;
    if (dtype == Dtype::kFloat) y = {address<float>(array, one), array.strides.back(), y.is_number};
    for (int64_t row = 0; dtype != Dtype::kFloat && row < rows_; ++row)
      widen(dtype, address<uint16_t>(array, one, row), y.row(row), n);
  }

  void store(const Instruction& one, const Value& x, int64_t n) const {
    const rows::Array& array = launch_.outputs[one.slot];
    const Dtype dtype = program_.outputs[one.slot].dtype;
    if (is_summed(one.slot)) {
      float* sum = sums(one.slot) + column_of(one);
      for (int64_t row = 0; row < rows_; ++row) {
        const Reader term(x, row);
        for_each_place(n, [&](auto at) HWY_ATTR { at.add(term[at], sum); });
      }
    } else if (dtype == Dtype::kFloat) {
      map([](Floats a) HWY_ATTR { return a; }, {address<float>(array, one), array.strides.back()}, rows_, n, x);
    } else {
      for (int64_t row = 0; row < rows_; ++row) narrow(dtype, Reader(x, row), address<uint16_t>(array, one, row), n);
    }
  }

  void draw(const Instruction& one, const Value& y, int64_t n) const {
    for (int64_t row = 0; row < rows_; ++row) {
      const RowMask mask({one.number, launch_.seeds[one.slot]}, first_row_ + row);
      for_each_place(n, [&, to = y.row(row), column = column_of(one)](auto at)
                            HWY_ATTR { at.store(mask.from(column + at.offset), to); });
    }
  }

  void reduce(const Instruction& one, const Value& x, const Value& y) const {
    const int64_t n = code_[one.operands()[0]].width;
    for (int64_t row = 0; row < rows_; ++row)
      y.data[row] = one.op == Op::kSum ? sum_of(x.row(row), n) : largest_of(x.row(row), n);
  }

  void fill(size_t index) const {
    const Instruction& one = code_[index];
    const int64_t n = std::min(one.width - first_column_, most_columns_);
    float filler = launch_.filler;
    if (one.op == Op::kStore && n > 0 && !is_summed(one.slot)) store(one, {&filler, 0, true}, n);
  }

  void execute(size_t index) {
    const Instruction& one = code_[index];
    // Numbers are computed with the first columns, and stay for the others.
    const int64_t n = std::min(one.width - first_column_, most_columns_);
    if (n <= 0) return;
    Value& y = values_[index] = {memory_.get() + buffers_[index], n, one.width == 1};
    const auto x = [&](int operand) -> const Value& { return values_[one.operand_slots[operand]]; };
    const auto unary = [&](auto function) HWY_ATTR { map(function, y, rows_, n, x(0)); };
    const auto binary = [&](auto function) HWY_ATTR { map(function, y, rows_, n, x(0), x(1)); };
    // clang-format off
    switch (one.op) {
      case Op::kLoad: return load(one, y, n);
      case Op::kConstant: *y.data = one.number; y.stride = 0; return;
      case Op::kMask: return draw(one, y, n);
      case Op::kStore: return store(one, x(0), n);
      case Op::kSum: case Op::kLargest: return reduce(one, x(0), y);
      case Op::kRoundToBFloat16: return unary([](Floats a) HWY_ATTR { return to_bfloat16(a); });
      case Op::kRoundToHalf: return unary([](Floats a) HWY_ATTR { return to_half(a); });
      case Op::kSqrt: return unary([](Floats a) HWY_ATTR { return hn::Sqrt(a); });
      case Op::kRsqrt: return unary([](Floats a) HWY_ATTR { return hn::Div(all(1), hn::Sqrt(a)); });
      case Op::kExp: return unary([](Floats a) HWY_ATTR { return exp_of(a); });
      case Op::kLog: return unary([](Floats a) HWY_ATTR { return log_of(a); });
      case Op::kTanh: return unary([](Floats a) HWY_ATTR { return tanh_of(a); });
      case Op::kSigmoid: return unary([](Floats a) HWY_ATTR { return sigmoid_of(a); });
      case Op::kErf: return unary([](Floats a) HWY_ATTR { return erf_of(a); });
      case Op::kSin: return unary([](Floats a) HWY_ATTR { return wave_of<true>(a); });
      case Op::kCos: return unary([](Floats a) HWY_ATTR { return wave_of<false>(a); });
      case Op::kAdd: return binary([](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); });
      case Op::kSub: return binary([](Floats a, Floats b) HWY_ATTR { return hn::Sub(a, b); });
      case Op::kMul: return binary([](Floats a, Floats b) HWY_ATTR { return hn::Mul(a, b); });
      case Op::kDiv: return binary([](Floats a, Floats b) HWY_ATTR { return hn::Div(a, b); });
      case Op::kLess:
        return binary([](Floats a, Floats b) HWY_ATTR { return hn::IfThenElseZero(hn::Lt(a, b), all(1)); });
      case Op::kLessOrEqual:
        return binary([](Floats a, Floats b) HWY_ATTR { return hn::IfThenElseZero(hn::Le(a, b), all(1)); });
      case Op::kSelect:
        return map([](Floats a, Floats b, Floats c) HWY_ATTR { return hn::IfThenElse(hn::Eq(a, all(0)), c, b); },
                   y, rows_, n, x(0), x(1), x(2));
    }
    // clang-format on
  }

  const rows::Launch& launch_;
  const rows::Program& program_ = launch_.program;
  const std::vector<Instruction>& code_ = program_.code;
  // A block has whole rows, unless they are long and no reduction needs them whole.
  const int64_t widest_ = program_.widest();
  const int64_t most_columns_ = program_.has_reduction() ? widest_ : std::min(widest_, kBlock);
  const int64_t most_rows_ = std::max<int64_t>(kBlock / most_columns_, 1);

  hwy::AlignedFreeUniquePtr<float[]> memory_;
  // These two are indexed by instruction.
  std::vector<int64_t> buffers_;
  std::vector<Value> values_;

  // These say where the block is. Its rows differ only along the last axis.
  int64_t part_ = 0;
  int64_t first_row_ = 0;
  rows::Axes position_{};
  int64_t rows_ = 0;
  int64_t first_column_ = 0;
};

void interpret(const rows::Launch& launch, int64_t begin, int64_t end) {
  Interpreter interpreter(launch);
  for (int64_t part = begin; part < end; ++part) interpreter.run(part);
}

}  // namespace
}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipewright::kernels::cpu {

HWY_EXPORT(interpret);
void interpret(const rows::Launch& launch, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(interpret)(launch, begin, end);
}

}  // namespace pipewright::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/transpose.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/rows.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

HWY_FLATTEN void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
                           int64_t columns) {
  const auto plainly = [=](int64_t first_row, int64_t last_row, int64_t first_column) {
    for (int64_t row = first_row; row < last_row; ++row) {
      for (int64_t column = first_column; column < columns; ++column)
        to[column * to_stride + row] = from[row * from_stride + column];
    }
  };
  int64_t row = 0;
#if HWY_TARGET != HWY_SCALAR
  // This loop transposes squares of four by four in registers.
  const hn::FixedTag<float, 4> four;
  for (; row + 4 <= rows; row += 4) {
    int64_t column = 0;
    for (; column + 4 <= columns; column += 4) {
      const auto line = [&](int64_t i) HWY_ATTR { return hn::LoadU(four, from + (row + i) * from_stride + column); };
      const auto finish = [&](auto upper, auto lower, int64_t i) HWY_ATTR {
        hn::StoreU(hn::InterleaveLower(four, upper, lower), four, to + (column + i) * to_stride + row);
        hn::StoreU(hn::InterleaveUpper(four, upper, lower), four, to + (column + i + 1) * to_stride + row);
      };
      const auto a = line(0), b = line(1), c = line(2), d = line(3);
      finish(hn::InterleaveLower(four, a, c), hn::InterleaveLower(four, b, d), 0);
      finish(hn::InterleaveUpper(four, a, c), hn::InterleaveUpper(four, b, d), 2);
    }
    plainly(row, row + 4, column);
  }
#endif
  plainly(row, rows, 0);
}

}  // namespace
}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipewright::kernels::cpu {

HWY_EXPORT(transpose);
void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows, int64_t columns) {
  HWY_DYNAMIC_DISPATCH(transpose)(from, from_stride, to, to_stride, rows, columns);
}

}  // namespace pipewright::kernels::cpu
#endif

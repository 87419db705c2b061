#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/dropout_rows.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/rows.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

HWY_FLATTEN void drop(const Dropout& dropout, int64_t row, int64_t column, float* x, int64_t n) {
  const RowMask mask(dropout, row);
  for_each_place(n, [&](auto at) HWY_ATTR { at.store(hn::Mul(at.load(x), mask.from(column + at.offset)), x); });
}

}  // namespace
}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipewright::kernels::cpu {

HWY_EXPORT(drop);
void drop(const Dropout& dropout, int64_t row, int64_t column, float* x, int64_t n) {
  HWY_DYNAMIC_DISPATCH(drop)(dropout, row, column, x, n);
}

}  // namespace pipewright::kernels::cpu
#endif

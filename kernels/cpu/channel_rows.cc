#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/channel_rows.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/rows.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

// Calls `body` with each place in a row, and the offset of that row.
template <class Body>
HWY_INLINE void for_each_cell(int64_t rows, int64_t columns, Body body) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_place(columns, [&](auto at) HWY_ATTR { body(at, row * columns); });
  }
}

template <class At>
HWY_INLINE Floats deviation(const float* mean, At at, const float* x) {
  return hn::Sub(at.load(x), at.load(mean));
}

template <class At>
HWY_INLINE Floats scaled(const Channels& channels, At at, const float* x) {
  return hn::MulAdd(deviation(channels.mean, at, x), at.load(channels.scale), at.load(channels.shift));
}

// Returns `values`, with zeros where the ReLU gives zero.
template <class At>
HWY_INLINE Floats let_through(const Channels& channels, At at, const float* x, Floats values) {
  return channels.relu ? hn::IfThenZeroElse(hn::Le(scaled(channels, at, x), all(0)), values) : values;
}

HWY_FLATTEN void sum_columns(const float* x, int64_t rows, int64_t columns, float* sums) {
  for_each_cell(rows, columns, [=](auto at, int64_t row) HWY_ATTR { at.add(at.load(x + row), sums); });
}

HWY_FLATTEN void sum_squared_deviations(const float* x, const float* mean, int64_t rows, int64_t columns, float* sums) {
  for_each_cell(rows, columns, [=](auto at, int64_t row) HWY_ATTR {
    const Floats distance = deviation(mean, at, x + row);
    at.add(hn::Mul(distance, distance), sums);
  });
}

HWY_FLATTEN void scale_channels(const Channels& channels, const float* x, int64_t rows, float* y) {
  for_each_cell(rows, channels.count, [=](auto at, int64_t row) HWY_ATTR {
    at.store(let_through(channels, at, x + row, scaled(channels, at, x + row)), y + row);
  });
}

HWY_FLATTEN void sum_channel_gradients(const Channels& channels, const float* x, const float* dy, int64_t rows,
                                       float* plain, float* weighted) {
  for_each_cell(rows, channels.count, [=](auto at, int64_t row) HWY_ATTR {
    const Floats gradient = let_through(channels, at, x + row, at.load(dy + row));
    at.add(hn::Mul(gradient, deviation(channels.mean, at, x + row)), weighted);
    at.add(gradient, plain);
  });
}

HWY_FLATTEN void scale_channels_backward(const Channels& channels, const float* offset, const float* slope,
                                         const float* x, const float* dy, int64_t rows, float* dx) {
  for_each_cell(rows, channels.count, [=](auto at, int64_t row) HWY_ATTR {
    const Floats gradient = hn::Sub(let_through(channels, at, x + row, at.load(dy + row)), at.load(offset));
    const Floats centered = hn::NegMulAdd(deviation(channels.mean, at, x + row), at.load(slope), gradient);
    at.store(hn::Mul(centered, at.load(channels.scale)), dx + row);
  });
}

}  // namespace
}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipewright::kernels::cpu {

HWY_EXPORT(sum_columns);
void sum_columns(const float* x, int64_t rows, int64_t columns, float* sums) {
  HWY_DYNAMIC_DISPATCH(sum_columns)(x, rows, columns, sums);
}

HWY_EXPORT(sum_squared_deviations);
void sum_squared_deviations(const float* x, const float* mean, int64_t rows, int64_t columns, float* sums) {
  HWY_DYNAMIC_DISPATCH(sum_squared_deviations)(x, mean, rows, columns, sums);
}

HWY_EXPORT(scale_channels);
void scale_channels(const Channels& channels, const float* x, int64_t rows, float* y) {
  HWY_DYNAMIC_DISPATCH(scale_channels)(channels, x, rows, y);
}

HWY_EXPORT(sum_channel_gradients);
void sum_channel_gradients(const Channels& channels, const float* x, const float* dy, int64_t rows, float* plain,
                           float* weighted) {
  HWY_DYNAMIC_DISPATCH(sum_channel_gradients)(channels, x, dy, rows, plain, weighted);
}

HWY_EXPORT(scale_channels_backward);
void scale_channels_backward(const Channels& channels, const float* offset, const float* slope, const float* x,
                             const float* dy, int64_t rows, float* dx) {
  HWY_DYNAMIC_DISPATCH(scale_channels_backward)(channels, offset, slope, x, dy, rows, dx);
}

}  // namespace pipewright::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/softmax_rows.cc"
#include <hwy/foreach_target.h>

#include <cmath>

#include "kernels/cpu/rows.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

HWY_FLATTEN float largest(const float* x, int64_t n) { return largest_of(x, n); }

// Turns x into e^(x - shift), and returns the sum.
HWY_INLINE float exponentiate(float* x, float shift, int64_t n) {
  Floats sum = all(0);
  for_each_place(n, [&](auto at) HWY_ATTR {
    const Floats power = at.pad(decay(hn::Sub(at.load(x), all(shift))), 0);
    sum = hn::Add(sum, power);
    at.store(power, x);
  });
  return total(sum);
}

HWY_INLINE void multiply(float* x, float factor, int64_t n) {
  for_each_place(n, [=](auto at) HWY_ATTR { at.store(hn::Mul(at.load(x), all(factor)), x); });
}

HWY_FLATTEN void softmax(float* scores, float scale, const float* mask, int64_t n) {
  for_each_place(n, [=](auto at) HWY_ATTR {
    at.store(hn::MulAdd(at.load(scores), all(scale), mask != nullptr ? at.load(mask) : all(0)), scores);
  });
  const float most = largest(scores, n);
  const float sum = exponentiate(scores, most == -INFINITY ? 0 : most, n);
  multiply(scores, sum == 0 ? 0 : 1 / sum, n);
}

HWY_FLATTEN void softmax_backward(const float* weights, float* gradient, float scale, int64_t n) {
  Floats sum = all(0);
  for_each_place(n, [&](auto at) HWY_ATTR { sum = hn::MulAdd(at.load(weights), at.load(gradient), sum); });
  const Floats mean = all(total(sum));
  for_each_place(n, [&](auto at) HWY_ATTR {
    at.store(hn::Mul(hn::Mul(at.load(weights), all(scale)), hn::Sub(at.load(gradient), mean)), gradient);
  });
}

HWY_FLATTEN float cross_entropy(float* logits, int64_t label, int64_t n) {
  const float most = largest(logits, n);
  const float behind = most - logits[label];
  const float sum = exponentiate(logits, most, n);
  multiply(logits, 1 / sum, n);
  logits[label] -= 1;
  return std::log(sum) + behind;
}

}  // namespace
}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipewright::kernels::cpu {

HWY_EXPORT(largest);
float largest(const float* x, int64_t n) { return HWY_DYNAMIC_DISPATCH(largest)(x, n); }

HWY_EXPORT(softmax);
void softmax(float* scores, float scale, const float* mask, int64_t n) {
  HWY_DYNAMIC_DISPATCH(softmax)(scores, scale, mask, n);
}

HWY_EXPORT(softmax_backward);
void softmax_backward(const float* weights, float* gradient, float scale, int64_t n) {
  HWY_DYNAMIC_DISPATCH(softmax_backward)(weights, gradient, scale, n);
}

HWY_EXPORT(cross_entropy);
float cross_entropy(float* logits, int64_t label, int64_t n) {
  return HWY_DYNAMIC_DISPATCH(cross_entropy)(logits, label, n);
}

}  // namespace pipewright::kernels::cpu
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/norm_rows.cc"
#include <hwy/foreach_target.h>

#include <cmath>

#include "kernels/cpu/rows.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

HWY_FLATTEN Moments normalize(const Norm& norm, const float* x, const float* weight, const float* bias, float* y,
                              int64_t n) {
  const float share = 1 / static_cast<float>(n);
  Floats sum = all(0);
  if (norm.centered) for_each_place(n, [&](auto at) HWY_ATTR { sum = hn::Add(sum, at.load(x)); });
  const float mean = total(sum) * share;

  Floats squares = all(0);
  for_each_place(n, [&](auto at) HWY_ATTR {
    const Floats deviation = at.pad(hn::Sub(at.load(x), all(mean)), 0);
    squares = hn::MulAdd(deviation, deviation, squares);
  });
  const float inverse = 1 / std::sqrt(total(squares) * share + norm.epsilon);

  for_each_place(n, [&](auto at) HWY_ATTR {
    const Floats standard = hn::Mul(hn::Sub(at.load(x), all(mean)), all(inverse));
    at.store(hn::MulAdd(standard, at.load(weight), bias != nullptr ? at.load(bias) : all(0)), y);
  });
  return {mean, inverse};
}

HWY_FLATTEN void normalize_backward(const Norm& norm, Moments moments, const float* x, const float* weight,
                                    const float* dy, float* dx, float* dweight, float* dbias, int64_t n) {
  const auto standard = [&](auto at) HWY_ATTR {
    return at.pad(hn::Mul(hn::Sub(at.load(x), all(moments.mean)), all(moments.inverse_deviation)), 0);
  };
  Floats plain = all(0);
  Floats weighted = all(0);
  for_each_place(n, [&](auto at) HWY_ATTR {
    const Floats gradient = at.load(dy);
    const Floats product = hn::Mul(gradient, standard(at));
    plain = hn::MulAdd(gradient, at.load(weight), plain);
    weighted = hn::MulAdd(product, at.load(weight), weighted);
    at.add(product, dweight);
    at.add(gradient, dbias);
  });
  const Floats offset = all(norm.centered ? total(plain) / static_cast<float>(n) : 0);
  const Floats slope = all(total(weighted) / static_cast<float>(n));
  for_each_place(n, [&](auto at) HWY_ATTR {
    const Floats centered = hn::NegMulAdd(standard(at), slope, hn::MulSub(at.load(dy), at.load(weight), offset));
    at.store(hn::Mul(centered, all(moments.inverse_deviation)), dx);
  });
}

}  // namespace
}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipewright::kernels::cpu {

HWY_EXPORT(normalize);
Moments normalize(const Norm& norm, const float* x, const float* weight, const float* bias, float* y, int64_t n) {
  return HWY_DYNAMIC_DISPATCH(normalize)(norm, x, weight, bias, y, n);
}

HWY_EXPORT(normalize_backward);
void normalize_backward(const Norm& norm, Moments moments, const float* x, const float* weight, const float* dy,
                        float* dx, float* dweight, float* dbias, int64_t n) {
  HWY_DYNAMIC_DISPATCH(normalize_backward)(norm, moments, x, weight, dy, dx, dweight, dbias, n);
}

}  // namespace pipewright::kernels::cpu
#endif

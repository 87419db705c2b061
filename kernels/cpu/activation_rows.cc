#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/activation_rows.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/rows.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = decay(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, all(0)), small, all(1)), hn::Add(small, all(1)));
}

// Each activation is x * share(x). This returns the share, and sets `slope` to its derivative.
template <Activation kKind>
HWY_INLINE Floats share(Floats x, Floats& slope) {
  const Floats square = hn::Mul(x, x);
  if constexpr (kKind == Activation::kGelu) {
    // Formula 26.2.17 of Abramowitz and Stegun gives the normal distribution's tail, and is off by less than 7.5e-8.
    slope = hn::Mul(decay(hn::Mul(square, all(-0.5F))), all(0.39894228F));
    const Floats t = hn::Div(all(1), hn::MulAdd(hn::Abs(x), all(0.2316419F), all(1)));
    Floats series = all(1.330274429F);
    for (const float term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
      series = hn::MulAdd(series, t, all(term));
    }
    const Floats tail = hn::Mul(hn::Mul(series, t), slope);
    return hn::IfThenElse(hn::Lt(x, all(0)), tail, hn::Sub(all(1), tail));
  } else {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.5957691216F;
    constexpr float kCubic = kLinear * 0.044715F;
    constexpr bool kSilu = kKind == Activation::kSilu;
    const Floats result = sigmoid(kSilu ? x : hn::Mul(x, hn::MulAdd(square, all(kCubic), all(kLinear))));
    slope = hn::NegMulAdd(result, result, result);
    if (!kSilu) slope = hn::Mul(slope, hn::MulAdd(square, all(3 * kCubic), all(kLinear)));
    return result;
  }
}

// Calls `body` with each place, its x, the share and the share's slope.
template <class Body>
HWY_INLINE void for_each_share(Activation kind, const float* x, int64_t n, Body body) {
  const auto run = [&]<Activation kKind>() HWY_ATTR {
    for_each_place(n, [&](auto at) HWY_ATTR {
      const Floats input = at.load(x);
      Floats slope;
      const Floats result = share<kKind>(input, slope);
      body(at, input, result, slope);
    });
  };
  if (kind == Activation::kGelu) run.template operator()<Activation::kGelu>();
  if (kind == Activation::kGeluTanh) run.template operator()<Activation::kGeluTanh>();
  if (kind == Activation::kSilu) run.template operator()<Activation::kSilu>();
}

HWY_FLATTEN void activate(Activation kind, const float* x, const float* gate, float* y, int64_t n) {
  for_each_share(kind, x, n, [=](auto at, Floats input, Floats part, Floats) HWY_ATTR {
    const Floats output = hn::Mul(input, part);
    at.store(gate != nullptr ? hn::Mul(output, at.load(gate)) : output, y);
  });
}

HWY_FLATTEN void activate_backward(Activation kind, const float* x, const float* gate, const float* dy, float* dx,
                                   float* dgate, int64_t n) {
  for_each_share(kind, x, n, [=](auto at, Floats input, Floats part, Floats slope) HWY_ATTR {
    Floats gradient = at.load(dy);
    if (gate != nullptr) {
      at.store(hn::Mul(gradient, hn::Mul(input, part)), dgate);
      gradient = hn::Mul(gradient, at.load(gate));
    }
    at.store(hn::Mul(gradient, hn::MulAdd(input, slope, part)), dx);
  });
}

HWY_FLATTEN void drop(const Dropout& dropout, int64_t row, const float* x, const float* residual, float* y, int64_t n,
                      int64_t column) {
  const hn::RebindToUnsigned<decltype(kFloats)> words;
  const uint64_t key = dropout.key_of(row);
  const auto threshold = hn::Set(words, static_cast<uint32_t>(dropout.probability * 0x1p32));
  const Floats scale = all(static_cast<float>(1 / (1 - dropout.probability)));
  for_each_place(n, [&](auto at) HWY_ATTR {
    // The hash is MurmurHash3's finalizer, applied to a counter that both halves of the key have stirred.
    auto bits = hn::Add(hn::Iota(words, 0), hn::Set(words, static_cast<uint32_t>(key + column + at.offset)));
    bits = hn::Xor(hn::Mul(bits, hn::Set(words, 0x9e3779b1)), hn::Set(words, static_cast<uint32_t>(key >> 32)));
    bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(words, 0x85ebca6b));
    bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<13>(bits)), hn::Set(words, 0xc2b2ae35));
    const Floats kept =
        hn::Mul(at.load(x), hn::IfThenZeroElse(hn::RebindMask(kFloats, hn::Lt(bits, threshold)), scale));
    at.store(residual != nullptr ? hn::Add(kept, at.load(residual)) : kept, y);
  });
}

}  // namespace
}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipewright::kernels::cpu {

HWY_EXPORT(activate);
void activate(Activation kind, const float* x, const float* gate, float* y, int64_t n) {
  HWY_DYNAMIC_DISPATCH(activate)(kind, x, gate, y, n);
}

HWY_EXPORT(activate_backward);
void activate_backward(Activation kind, const float* x, const float* gate, const float* dy, float* dx, float* dgate,
                       int64_t n) {
  HWY_DYNAMIC_DISPATCH(activate_backward)(kind, x, gate, dy, dx, dgate, n);
}

HWY_EXPORT(drop);
void drop(const Dropout& dropout, int64_t row, const float* x, const float* residual, float* y, int64_t n,
          int64_t column) {
  HWY_DYNAMIC_DISPATCH(drop)(dropout, row, x, residual, y, n, column);
}

}  // namespace pipewright::kernels::cpu
#endif

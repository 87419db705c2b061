// These are the functions of row programs on vectors. Unlike Highway's own, they take any argument, and keep a NaN.
// Highway includes this once for each instruction set, hence the guard that toggles.
#if defined(PIPEWRIGHT_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PIPEWRIGHT_FUNCTIONS_INL_H
#undef PIPEWRIGHT_FUNCTIONS_INL_H
#else
#define PIPEWRIGHT_FUNCTIONS_INL_H
#endif

#include <cmath>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)

HWY_INLINE Floats unless_nan(Floats x, Floats y) { return hn::IfThenElse(hn::IsNaN(x), x, y); }

HWY_INLINE Floats exp_of(Floats x) {
  // Below -104 the result is zero, but the way there would lead through subnormal numbers, which are slow.
  const auto vanishes = hn::Lt(x, all(-104));
  return unless_nan(x,
                    hn::IfThenZeroElse(vanishes, hn::Exp(kFloats, hn::IfThenZeroElse(vanishes, hn::Min(x, all(100))))));
}

HWY_INLINE Floats log_of(Floats x) {
  const Floats beyond = hn::IfThenElse(hn::Eq(x, all(0)), all(-INFINITY), hn::Sqrt(x));
  return hn::IfThenElse(hn::And(hn::Gt(x, all(0)), hn::IsFinite(x)), hn::Log(kFloats, x), beyond);
}

HWY_INLINE Floats tanh_of(Floats x) { return unless_nan(x, hn::Tanh(kFloats, x)); }

HWY_INLINE Floats sigmoid_of(Floats x) {
  const Floats small = exp_of(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, all(0)), small, all(1)), hn::Add(small, all(1)));
}

HWY_INLINE Floats polynomial(Floats x, std::initializer_list<float> highest_first) {
  Floats sum = all(*highest_first.begin());
  for (const float* term = highest_first.begin() + 1; term != highest_first.end(); ++term)
    sum = hn::MulAdd(sum, x, all(*term));
  return sum;
}

// Formula 7.1.26 of Abramowitz and Stegun is off by less than 1.5e-7. Near zero, the Taylor series keeps more digits.
HWY_INLINE Floats erf_of(Floats x) {
  const Floats square = hn::Mul(x, x);
  const Floats t = hn::Div(all(1), hn::MulAdd(hn::Abs(x), all(0.3275911F), all(1)));
  const Floats tail = polynomial(t, {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F});
  const Floats far = hn::CopySign(hn::NegMulAdd(hn::Mul(tail, t), decay(hn::Neg(square)), all(1)), x);
  const Floats near = hn::Mul(x, polynomial(square, {-0.026866171F, 0.112837917F, -0.376126389F, 1.128379167F}));
  return hn::IfThenElse(hn::Lt(square, all(0.0625F)), near, far);
}

// Highway's sine and cosine take angles up to 39,000.
template <bool kSine>
HWY_INLINE Floats wave_of(Floats x) {
  if (hn::AllTrue(kFloats, hn::Lt(hn::Abs(x), all(39000)))) return kSine ? hn::Sin(kFloats, x) : hn::Cos(kFloats, x);
  HWY_ALIGN float lanes[hn::MaxLanes(kFloats)] = {};
  hn::Store(x, kFloats, lanes);
  for (float& lane : lanes) lane = kSine ? std::sin(lane) : std::cos(lane);
  return hn::Load(kFloats, lanes);
}

// These round to the nearest 16-bit number, with ties to even. Highway's own conversions of fp16 neither round nor keep
// an infinity on a processor that has no instruction for them.
HWY_INLINE Floats to_bfloat16(Floats x) {
  const auto bits = hn::BitCast(kWords, x);
  const auto half = hn::Add(hn::And(hn::ShiftRight<16>(bits), word(1)), word(0x7fff));
  return hn::IfThenElse(hn::IsNaN(x), all(NAN), hn::BitCast(kFloats, hn::And(hn::Add(bits, half), word(0xffff0000))));
}

HWY_INLINE Floats to_half(Floats x) {
  // Adding a number 2^13 times as large drops the 13 bits that fp16 lacks.
  const Floats size = hn::Abs(x);
  const Floats power = hn::And(hn::Max(size, all(0x1p-14F)), all(INFINITY));
  const Floats shift = hn::Mul(power, all(0x1p13F));
  const Floats rounded = hn::IfThenElse(hn::Ge(size, all(65520)), all(INFINITY), hn::Sub(hn::Add(size, shift), shift));
  return hn::CopySign(rounded, x);
}

// These two convert between floats that fp16 holds exactly and their 16 bits.
HWY_INLINE Words bits_of_half(Floats x) {
  const Floats size = hn::Abs(x);
  const Words bits = hn::BitCast(kWords, size);
  const Words normal = hn::Sub(hn::ShiftRight<13>(bits), word(112 << 10));
  const Words tiny = hn::And(hn::BitCast(kWords, hn::Add(size, all(0.5F))), word(0x3ff));
  const Words beyond = hn::IfThenElse(hn::Gt(bits, word(0x7f800000)), word(0x7e00), word(0x7c00));
  const Words magnitude = hn::IfThenElse(hn::Lt(bits, word(113 << 23)), tiny,
                                         hn::IfThenElse(hn::Lt(bits, word(0x7f800000)), normal, beyond));
  return hn::Or(magnitude, hn::And(hn::ShiftRight<16>(hn::BitCast(kWords, x)), word(0x8000)));
}

HWY_INLINE Floats half_of_bits(Words bits) {
  const Words magnitude = hn::And(bits, word(0x7fff));
  const Words bias = hn::IfThenElse(hn::Lt(magnitude, word(0x7c00)), word(112 << 23), word(224 << 23));
  const Floats tiny = hn::Sub(hn::BitCast(kFloats, hn::Or(magnitude, word(0x3f000000))), all(0.5F));
  const Words size = hn::IfThenElse(hn::Lt(magnitude, word(0x400)), hn::BitCast(kWords, tiny),
                                    hn::Add(hn::ShiftLeft<13>(magnitude), bias));
  return hn::BitCast(kFloats, hn::Or(size, hn::ShiftLeft<16>(hn::And(bits, word(0x8000)))));
}

}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

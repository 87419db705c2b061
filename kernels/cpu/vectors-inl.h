// The vector loops share these utilities. Highway includes this once for each instruction set, hence the guard that
// toggles.
#if defined(PIPEWRIGHT_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef PIPEWRIGHT_VECTORS_INL_H
#undef PIPEWRIGHT_VECTORS_INL_H
#else
#define PIPEWRIGHT_VECTORS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cmath>
#include <cstdint>

#include "kernels/cpu/dropout.h"

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<decltype(kFloats)>;
inline constexpr hn::RebindToUnsigned<decltype(kFloats)> kWords;
using Words = hn::Vec<decltype(kWords)>;

HWY_INLINE Words word(uint32_t value) { return hn::Set(kWords, value); }
HWY_INLINE Floats all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE float total(Floats values) { return hn::ReduceSum(kFloats, values); }

// A Place is one vector's worth of an array: a whole vector, or what is left at the end.
template <bool kWhole>
struct Place {
  int64_t offset;
  size_t count;

  HWY_INLINE Floats load(const float* array) const {
    return kWhole ? hn::LoadU(kFloats, array + offset) : hn::LoadN(kFloats, array + offset, count);
  }
  HWY_INLINE void store(Floats values, float* array) const {
    kWhole ? hn::StoreU(values, kFloats, array + offset) : hn::StoreN(values, kFloats, array + offset, count);
  }
  HWY_INLINE void add(Floats values, float* array) const { store(hn::Add(load(array), values), array); }
  // Returns `values` with `padding` in the lanes that lie beyond the end.
  HWY_INLINE Floats pad(Floats values, float padding) const {
    return kWhole ? values : hn::IfThenElse(hn::FirstN(kFloats, count), values, all(padding));
  }
};

template <class Body>
HWY_INLINE void for_each_place(int64_t n, Body body) {
  const size_t lanes = hn::Lanes(kFloats);
  int64_t offset = 0;
  for (; offset + static_cast<int64_t>(lanes) <= n; offset += lanes) body(Place<true>{offset, lanes});
  if (offset < n) body(Place<false>{offset, static_cast<size_t>(n - offset)});
}

HWY_INLINE float largest_of(const float* x, int64_t n) {
  Floats most = all(-INFINITY);
  for_each_place(n, [&](auto at) HWY_ATTR { most = hn::Max(most, at.pad(at.load(x), -INFINITY)); });
  return hn::ReduceMax(kFloats, most);
}

// Returns e^x for x <= 0. It keeps a NaN, and gives zero in place of a subnormal number, which would slow all that
// follows.
HWY_INLINE Floats decay(Floats x) {
  const Floats least = all(-87);
  return hn::IfThenElse(hn::Ge(x, least), hn::Exp(kFloats, hn::Max(x, least)), hn::IfThenZeroElse(hn::Lt(x, least), x));
}

// A RowMask gives the factors by which dropout multiplies one row. The GPU's kernels draw the same; see cuda_source.cc.
class RowMask {
 public:
  RowMask(const Dropout& dropout, int64_t row)
      : key_(dropout.key_of(row)), threshold_(dropout.threshold()), scale_(dropout.scale()) {}

  // The hash is MurmurHash3's finalizer, applied to a counter that both halves of the key have stirred.
  HWY_INLINE Floats from(int64_t column) const {
    Words bits = hn::Add(hn::Iota(kWords, 0), word(key_ + column));
    bits = hn::Xor(hn::Mul(bits, word(0x9e3779b1)), word(key_ >> 32));
    bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), word(0x85ebca6b));
    bits = hn::Mul(hn::Xor(bits, hn::ShiftRight<13>(bits)), word(0xc2b2ae35));
    return hn::IfThenZeroElse(hn::RebindMask(kFloats, hn::Lt(bits, word(threshold_))), all(scale_));
  }

 private:
  uint64_t key_;
  uint32_t threshold_;
  float scale_;
};

}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

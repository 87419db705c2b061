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

#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace pipewright::kernels::cpu::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kFloats;
using Floats = hn::Vec<decltype(kFloats)>;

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

// Returns e^x for x <= 0. It keeps a NaN, and gives zero in place of a subnormal number, which would slow all that
// follows.
HWY_INLINE Floats decay(Floats x) {
  const Floats least = all(-87);
  return hn::IfThenElse(hn::Ge(x, least), hn::Exp(kFloats, hn::Max(x, least)), hn::IfThenZeroElse(hn::Lt(x, least), x));
}

}  // namespace pipewright::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

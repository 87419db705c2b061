// Every generated kernel starts with this text, after the constants kPacks, kArrays, kSeeds and kLiterals.
#pragma once

#include <string_view>

namespace pipewright::kernels::gpu {

inline constexpr std::string_view kCudaPrelude = R"cuda(
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH UNROLL for (int i = 0; i < kShare; ++i)

constexpr int kShare = 8 * kPacks;
typedef float Share[kShare];

struct Array {
  void* data;
  long long strides[4];
};
struct Arguments {
  long long sizes[4], rows, teams, team;
  const bool* is_live;
  double filler;
  Array arrays[kArrays];
  unsigned long long seeds[kSeeds];
  int literals[kLiterals];
};

// A host compiler brings its own conversions of fp16.
#ifdef __CUDA_ARCH__
INLINE float float_of_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
INLINE unsigned short half_of_float(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

struct Float {
  float number;
  INLINE float get() const { return number; }
  static INLINE Float of(float x) { return {x}; }
};
struct BFloat16 {
  unsigned short bits;
  INLINE float get() const { return __uint_as_float((unsigned)bits << 16); }
  static INLINE BFloat16 of(float x) {
    const unsigned all = __float_as_uint(x);
    return {(unsigned short)(x != x ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16)};
  }
};
struct Half {
  unsigned short bits;
  INLINE float get() const { return float_of_half(bits); }
  static INLINE Half of(float x) { return {half_of_float(x)}; }
};
template <class Number>
struct alignas(16) Pack {
  Number lanes[8];
};

struct Member {
  int lane, team;

  INLINE int column(int i) const { return (i / 8 * team + lane) * 8 + i % 8; }

  // A pack at a row's end, or one that is not aligned, moves an element at a time.
  template <class Number>
  static INLINE bool is_whole(const Number* first, int left) {
    return left >= 8 && (unsigned long long)first % 16 == 0;
  }

  template <class Number>
  INLINE void load(Share& x, const Number* row, int width) const {
    UNROLL for (int p = 0; p < kShare; p += 8) {
      const Number* first = row + column(p);
      if (is_whole(first, width - column(p))) {
        const Pack<Number> pack = *(const Pack<Number>*)first;
        UNROLL for (int i = 0; i < 8; ++i) x[p + i] = pack.lanes[i].get();
      } else {
        UNROLL for (int i = 0; i < 8; ++i) x[p + i] = column(p + i) < width ? first[i].get() : 0;
      }
    }
  }

  template <class Number>
  INLINE void store(const Share& x, Number* row, int width) const {
    UNROLL for (int p = 0; p < kShare; p += 8) {
      Pack<Number> pack;
      UNROLL for (int i = 0; i < 8; ++i) pack.lanes[i] = Number::of(x[p + i]);
      if (is_whole(row + column(p), width - column(p))) {
        ((Pack<Number>*)row)[column(p) / 8] = pack;
      } else {
        UNROLL for (int i = 0; i < 8; ++i) if (column(p + i) < width) row[column(p + i)] = pack.lanes[i];
      }
    }
  }

  // A team is a power of two within a warp, or else a block of whole warps. The order of the terms is fixed.
  template <bool kSum>
  INLINE float reduce(const Share& x, int width) const {
    const auto combine = [](float a, float b) { return kSum ? a + b : fmaxf(a, b); };
    float result = kSum ? 0 : __uint_as_float(0xff800000);
    EACH result = column(i) < width ? combine(result, x[i]) : result;
    const unsigned members = team < 32 ? ((1u << team) - 1) << (threadIdx.x % 32 - lane) : ~0u;
    for (int distance = team < 32 ? team / 2 : 16; distance > 0; distance /= 2)
      result = combine(result, __shfl_xor_sync(members, result, distance));
    if (team <= 32) return result;

    __shared__ float of_warp[16];
    if (lane % 32 == 0) of_warp[lane / 32] = result;
    __syncthreads();
    result = of_warp[0];
    for (int warp = 1; warp < team / 32; ++warp) result = combine(result, of_warp[warp]);
    __syncthreads();
    return result;
  }
};

struct Position {
  unsigned along[4];

  INLINE Position(const Arguments& a, unsigned row) {
    UNROLL for (int axis = 3; axis >= 0; --axis) {
      const unsigned size = a.sizes[axis], rest = row < size ? 0 : row / size;
      along[axis] = row - rest * size;
      row = rest;
    }
  }

  template <class Number>
  INLINE Number* in(const Array& array) const {
    long long offset = 0;
    UNROLL for (int axis = 0; axis < 4; ++axis) offset += along[axis] * array.strides[axis];
    return (Number*)array.data + offset;
  }
};

// This draws what the CPU's RowMask does.
INLINE bool is_dropped(unsigned long long seed, unsigned row, unsigned column, unsigned threshold) {
  unsigned long long key = seed + (row + 1ull) * 0x9e3779b97f4a7c15;
  key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
  key = (key ^ key >> 27) * 0x94d049bb133111eb;
  key ^= key >> 31;
  unsigned bits = ((unsigned)key + column) * 0x9e3779b1 ^ (unsigned)(key >> 32);
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  return (bits ^ bits >> 13) * 0xc2b2ae35 < threshold;
}
)cuda";

}  // namespace pipewright::kernels::gpu

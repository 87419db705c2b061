// A GPU comes near its memory's bandwidth only if each thread moves 16 bytes at a time. So the row kernels load,
// compute and store packs of eight consecutive elements.
#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>

namespace pipewright::kernels::gpu {

constexpr int kLanes = 8;

// Calls `visit(lane)` for each lane. A loop might not be unrolled, and a GPU cannot keep an array in registers unless
// every index is a constant.
template <int Lane = 0, class Visit>
C10_HOST_DEVICE void each_lane(Visit visit) {
  visit(Lane);
  if constexpr (Lane + 1 < kLanes) each_lane<Lane + 1>(visit);
}

// A Span is the place of a pack in an array. If its size is below kLanes, the pack's other lanes mean nothing.
struct Span {
  int64_t first;
  int size;
};

// A Pack's arithmetic is lane by lane. A single number converts to a pack that has it in every lane.
struct Pack {
  float lanes[kLanes];

  C10_HOST_DEVICE Pack(float value = 0) {
    each_lane([&](int lane) { lanes[lane] = value; });
  }
  template <class Make>
  C10_HOST_DEVICE static Pack of(Make make) {
    Pack pack;
    each_lane([&](int lane) { pack.lanes[lane] = make(lane); });
    return pack;
  }

  C10_HOST_DEVICE float operator[](int lane) const { return lanes[lane]; }
  C10_HOST_DEVICE friend Pack operator-(const Pack& a, const Pack& b) {
    return of([&](int lane) { return a[lane] - b[lane]; });
  }
  C10_HOST_DEVICE friend Pack operator*(const Pack& a, const Pack& b) {
    return of([&](int lane) { return a[lane] * b[lane]; });
  }
};

// A Stored is a pack as it lies in memory. Copying one takes one 16-byte access, or two for fp32.
template <class Number>
struct alignas(16) Stored {
  Number lanes[kLanes];

  // Tells whether the span is a whole, aligned pack. Any other is moved one element at a time.
  C10_HOST_DEVICE static bool fits(const Number* numbers, Span span) {
    return span.size == kLanes && reinterpret_cast<uintptr_t>(numbers + span.first) % alignof(Stored) == 0;
  }
  // The address equals `numbers + first`. But given that expression, which the path for single elements also has, nvcc
  // splits some of the 16-byte stores.
  C10_HOST_DEVICE static Stored& at(Number* numbers, uint64_t first) {
    return reinterpret_cast<Stored*>(numbers + first % kLanes)[first / kLanes];
  }
};

template <class Number>
C10_HOST_DEVICE Pack load(Number* numbers, Span span) {
  if (!Stored<Number>::fits(numbers, span))
    return Pack::of([&](int lane) { return lane < span.size ? static_cast<float>(numbers[span.first + lane]) : 0; });
  const Stored<Number> stored = Stored<Number>::at(numbers, span.first);
  return Pack::of([&](int lane) { return static_cast<float>(stored.lanes[lane]); });
}

template <class Number>
C10_HOST_DEVICE void store(Number* numbers, Span span, const Pack& pack) {
  Stored<Number> stored;
  each_lane([&](int lane) { stored.lanes[lane] = pack[lane]; });
  if (Stored<Number>::fits(numbers, span)) {
    Stored<Number>::at(numbers, span.first) = stored;
    return;
  }
  each_lane([&](int lane) {
    if (lane < span.size) numbers[span.first + lane] = stored.lanes[lane];
  });
}

// Floats views contiguous numbers of any of three types as floats.
struct Floats {
  enum class Type : uint8_t { kFloat, kBFloat16, kHalf };
  void* data = nullptr;
  Type type = Type::kFloat;

  // Returns `use(numbers)`, where `numbers` is the pointer with its own type.
  template <class Use>
  C10_HOST_DEVICE auto typed(Use use) const {
    if (type == Type::kFloat) return use(static_cast<float*>(data));
    if (type == Type::kBFloat16) return use(static_cast<c10::BFloat16*>(data));
    return use(static_cast<c10::Half*>(data));
  }

  C10_HOST_DEVICE Pack operator[](Span span) const {
    return typed([&](auto* numbers) { return load(numbers, span); });
  }
  C10_HOST_DEVICE void set(Span span, const Pack& pack) const {
    typed([&](auto* numbers) { store(numbers, span, pack); });
  }
  C10_HOST_DEVICE void set(int64_t i, float value) const { set(Span{i, 1}, value); }

  // Returns how many elements the first one lies past the start of an aligned pack.
  int skew() const { return reinterpret_cast<uintptr_t>(data) / (type == Type::kFloat ? 4 : 2) % kLanes; }
};

}  // namespace pipewright::kernels::gpu

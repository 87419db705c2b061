// The kernels' dropout draws from a counter-based generator.
#pragma once

#include <cstdint>

namespace pipewright::kernels {

// Returns number `index` of SplitMix64's sequence.
constexpr uint64_t split_mix(uint64_t seed, int64_t index) {
  uint64_t x = seed + (static_cast<uint64_t>(index) + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Whether an element is dropped is a hash of the seed, its row and its column. So the backward draws the mask again
// instead of storing it, and it is the same for any number of threads and any width of vector.
struct Dropout {
  double probability = 0;  // The probability must be below 1.
  uint64_t seed = 0;

  uint64_t key_of(int64_t row) const { return split_mix(seed, row); }
  // An element is dropped if its 32-bit hash is below the threshold, and scaled otherwise.
  uint32_t threshold() const { return static_cast<uint32_t>(probability * 0x1p32); }
  float scale() const { return static_cast<float>(1 / (1 - probability)); }
};

}  // namespace pipewright::kernels

#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <string_view>

namespace pipewright {

// A Digest is a 64-bit hash that, unlike Abseil's, is the same in every process of a job. It guards against accidents
// only.
class Digest {
 public:
  Digest() = default;
  explicit Digest(uint64_t start) : state_(start) {}

  template <class T>
    requires std::integral<T> || std::is_enum_v<T>
  Digest& add(T number) {
    // SplitMix64's finalizer is a bijection in which every input bit reaches every output bit.
    uint64_t x = (state_ ^ static_cast<uint64_t>(number)) + 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    state_ = x ^ (x >> 31);
    return *this;
  }
  Digest& add(std::string_view bytes) { return add(std::hash<std::string_view>()(bytes)); }

  template <class Range>
  Digest& add_all(const Range& range) {
    // Shapes are most of what a recording hashes. Each element is mixed apart from the others, so they can overlap.
    uint64_t sum = range.size();
    for (uint64_t position = 0; const auto& element : range) sum += Digest(position += kStride).add(element).value();
    return add(sum);
  }

  uint64_t value() const { return state_; }

 private:
  static constexpr uint64_t kStride = 0xd1b54a32d192ed03;

  uint64_t state_ = 0;
};

}  // namespace pipewright

// Prints the FLOP/s of this core in a loop of nothing but fp32 multiply-adds, with its widest vectors.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/race/fma_peak.cc"
#include <hwy/foreach_target.h>
// After the line above, which includes this file once for each instruction set.
#include <hwy/highway.h>

#include <chrono>
#include <iostream>

HWY_BEFORE_NAMESPACE();
namespace pipewright::bench::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Twelve chains hide the latency of two pipes, and fit in AVX2's registers. Returns the FLOPs.
double multiply_and_add() {
  constexpr int kChains = 12;
  constexpr int kRounds = 1 << 20;
  const hn::CappedTag<float, 16> floats;
  volatile float unknown = 0.5F;
  const auto factor = hn::Set(floats, unknown);
  const auto run = [&](auto... chains) HWY_ATTR {
    static_assert(sizeof...(chains) == kChains);
    for (int round = 0; round < kRounds; ++round) ((chains = hn::MulAdd(chains, factor, factor)), ...);
    unknown = (hn::ReduceSum(floats, chains) + ...);
  };
  const auto start = [&]() HWY_ATTR { return hn::Set(floats, unknown); };
  run(start(), start(), start(), start(), start(), start(), start(), start(), start(), start(), start(), start());
  return 2.0 * kChains * kRounds * static_cast<double>(hn::Lanes(floats));
}

}  // namespace
}  // namespace pipewright::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace pipewright::bench {
namespace {

HWY_EXPORT(multiply_and_add);

double flops_per_second() {
  const auto start = std::chrono::steady_clock::now();
  for (double flops = 0;;) {
    flops += HWY_DYNAMIC_DISPATCH(multiply_and_add)();
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (seconds > 0.5) return flops / seconds;
  }
}

}  // namespace
}  // namespace pipewright::bench

int main() { std::cout << pipewright::bench::flops_per_second() << '\n'; }
#endif

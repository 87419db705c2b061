// Random draws inside a step come from LibTorch's default generator, seeded anew for each operator. So they depend on
// a key and the operator's number alone, and not on which rank runs it, when, or how often.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <cstdint>

#include "tensors/digest.h"

namespace pipewright {

// A RandomKey stands for a seed, a step, a replica and a microbatch.
struct RandomKey {
  uint64_t value = 0;

  RandomKey child(uint64_t number) const { return {Digest(value).add(number).value()}; }

  void seed_draw(int draw, at::Device device = at::kCPU) const {
    at::Generator generator =
        device.is_cpu() ? at::detail::getDefaultCPUGenerator() : at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(child(draw).value);
  }
};

// A GeneratorGuard leaves the program's own stream of random numbers as it found it.
class GeneratorGuard {
 public:
  GeneratorGuard() : generator_(at::detail::getDefaultCPUGenerator()), state_(generator_.get_state()) {}
  GeneratorGuard(const GeneratorGuard&) = delete;
  GeneratorGuard& operator=(const GeneratorGuard&) = delete;
  ~GeneratorGuard() { generator_.set_state(state_); }

 private:
  at::Generator generator_;
  at::Tensor state_;
};

}  // namespace pipewright

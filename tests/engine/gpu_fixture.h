// Fixtures for tests in fp32, and for those that need a GPU, be it a real one or the simulated one.
#pragma once

#include "engine/device/accelerator.h"
#include "tests/engine/simulated_gpu.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {

// The device on which this rank's stages run by default.
inline at::Device test_device() {
  if (Accelerator::get() == nullptr || Accelerator::get()->count() == 0) return at::kCPU;
  return Accelerator::get()->open(World::join().local_rank() % Accelerator::get()->count());
}

class InFloat : public ::testing::Test {
 protected:
  InFloat() { torch::set_default_dtype(caffe2::TypeMeta::Make<float>()); }
  ~InFloat() override { torch::set_default_dtype(caffe2::TypeMeta::Make<double>()); }
};

class Gpu : public InFloat {
 protected:
  void SetUp() override {
    if (device_.is_cpu()) GTEST_SKIP();
  }

  // Ranks that share a GPU wait for it at every transfer.
  static bool can_count() { return gpu_is_simulated() && Accelerator::get()->describe(0).identity != "shared"; }

  at::Device device_ = test_device();
};

}  // namespace pipewright::testing

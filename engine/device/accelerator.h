// An Accelerator provides what the engine needs from a kind of GPU, beyond what LibTorch offers for any device. The
// build picks cuda.cc or no_cuda.cc, and the tests install a simulated one, so all other GPU code also runs without a
// GPU.
#pragma once

#include <memory>
#include <string>

#include "engine/transport/group.h"
#include "launcher/membership.h"

namespace pipewright {

class Accelerator {
 public:
  struct Gpu {
    std::string name;
    std::string identity;  // No other GPU on any machine has the same identity.
    int64_t bytes;
  };
  struct Usage {
    int64_t bytes;
    int64_t peak;
  };

  virtual ~Accelerator() = default;

  // Returns the installed accelerator, or else the built-in one, which is null in a build without CUDA.
  static Accelerator* get();
  static void install(Accelerator* other);

  virtual at::DeviceType type() const = 0;
  // Returns text such as "CUDA 13.0, NCCL 2.28".
  virtual std::string versions() const = 0;
  virtual int count() const = 0;
  virtual Gpu describe(int index) const = 0;
  // Makes the GPU this thread's current device, for a program that may never use it.
  virtual void select(int /*index*/) {}
  // Makes the GPU this thread's current device, and readies the kernels.
  virtual at::Device open(int index) = 0;

  // Returns the current and peak bytes in tensors.
  virtual Usage usage(at::Device device) const = 0;
  virtual void reset_peak(at::Device device) = 0;

  // These two mark a named range for profilers.
  virtual void push_range(const std::string& name) = 0;
  virtual void pop_range() = 0;

  // Makes a group for tensors on `device`. No other member may use the same device. See make_gloo_group.
  virtual std::unique_ptr<Group> make_group(Membership& membership, const std::string& name,
                                            const std::vector<int>& ranks, int index, std::chrono::milliseconds timeout,
                                            at::Device device) = 0;
};

// The file that the build picks defines this function.
Accelerator* built_in_accelerator();

}  // namespace pipewright

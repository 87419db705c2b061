// All that the engine needs of a kind of GPU, beyond what LibTorch offers for any device. The build picks cuda.cc or
// no_cuda.cc, and the tests bring one that is simulated; so all other code for GPUs also runs where there is none.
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
    std::string identity;  // unlike that of any other, on any machine
    int64_t bytes;
  };
  struct Usage {
    int64_t bytes;
    int64_t peak;
  };

  virtual ~Accelerator() = default;

  // The build's, or the one that was installed. Null in a build without CUDA.
  static Accelerator* get();
  static void install(Accelerator* other);

  virtual at::DeviceType type() const = 0;
  // "CUDA 13.0, NCCL 2.28"
  virtual std::string versions() const = 0;
  virtual int count() const = 0;
  virtual Gpu describe(int index) const = 0;
  // Makes it this thread's device, and readies the kernels.
  virtual at::Device open(int index) = 0;

  // The bytes in tensors.
  virtual Usage usage(at::Device device) const = 0;
  virtual void reset_peak(at::Device device) = 0;

  // For profilers.
  virtual void push_range(const std::string& name) = 0;
  virtual void pop_range() = 0;

  // A group for tensors on `device`, which no other member may use; see make_gloo_group.
  virtual std::unique_ptr<Group> make_group(Membership& membership, const std::string& name,
                                            const std::vector<int>& ranks, int index, std::chrono::milliseconds timeout,
                                            at::Device device) = 0;
};

// Defined by the file that the build picks.
Accelerator* built_in_accelerator();

}  // namespace pipewright

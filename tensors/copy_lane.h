// A CopyLane copies between a GPU and pinned host memory on a stream of its own, beside the computation.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

namespace pipewright {

class CopyLane {
 public:
  struct Copy {
    at::Tensor tensor;
    c10::Event done;
  };

  explicit CopyLane(at::Device device);

  // Each copy starts after the work that the current stream has been given so far, and after this lane's earlier
  // copies. The caller may free the source at once. `host` is used again if it fits.
  Copy to_host(const at::Tensor& tensor, at::Tensor host = {}) const;
  Copy to_device(const at::Tensor& tensor) const;
  // Makes the current stream wait for the copy. The host does not wait.
  const at::Tensor& await(const Copy& copy) const;

 private:
  Copy start(at::Tensor to, const at::Tensor& from) const;

  c10::Stream stream_;
};

}  // namespace pipewright

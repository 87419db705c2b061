// A label makes a CPU tensor say that it is on a GPU.
//
// A program that has put its module on a GPU must see that GPU inside a step function. But an activation has no memory
// yet, and the engine needs the contents of masks and labels on the host. So both are CPU tensors with a label. Like a
// tensor without contents, a labelled one carries the tracer's dispatch key, so no kernel ever sees it as it is.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "tensors/contents.h"

namespace pipewright {

inline bool has_label(const at::Tensor& tensor) { return tensor.key_set().has(kTracerKey) && !tensor.is_cpu(); }

// Returns whether the tensor says that it is on a GPU, and its memory is there.
inline bool is_on_gpu(const at::Tensor& tensor) { return !tensor.is_cpu() && !tensor.is_meta() && !has_label(tensor); }

// Labels a strided tensor whose memory, if it has any, is the CPU's. The label of the CPU takes any other off.
void set_label(const at::Tensor& tensor, at::Device device);

// Makes a label true, by moving the memory to that device. Aliases of the tensor keep their labels until they are given
// to this function too. A tensor without a label or without contents stays as it is.
void honour_label(const at::Tensor& tensor);

// Moves those of the tensors that are on a GPU to the CPU, and labels them. They keep their identity, and leave their
// aliases behind. The host waits once.
void keep_on_host(std::span<const at::Tensor> tensors);

// While this lives, the tensor has no label.
class Unlabelled {
 public:
  explicit Unlabelled(const at::Tensor& tensor);
  Unlabelled(const Unlabelled&) = delete;
  Unlabelled& operator=(const Unlabelled&) = delete;
  ~Unlabelled();

 private:
  at::Tensor tensor_;  // It is undefined if there was no label.
  at::Device label_ = at::kCPU;
};

}  // namespace pipewright

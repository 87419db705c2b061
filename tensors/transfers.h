// These functions copy tensors between the host and a GPU, with as few waits of the host as can be.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace pipewright {

// Copies a CPU tensor to the device, with its strides, and does not wait for the device. Numbers stay on the CPU.
at::Tensor upload(const at::Tensor& tensor, at::Device device);

// Replaces each tensor that is on a GPU by a copy on the CPU, without history. The host waits once for all of them, and
// not at all if there are none.
void download(std::span<at::Tensor* const> tensors);

}  // namespace pipewright

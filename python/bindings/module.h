#pragma once

#include <torch/nn/module.h>

#include "python/bindings/calls.h"

namespace pipewright::python {

// A C++ module with the very tensors of a Python one, under the same names. It has no forward; the engine needs none.
std::shared_ptr<torch::nn::Module> skeleton_of(const py::handle& module);

}  // namespace pipewright::python

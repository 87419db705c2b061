#pragma once

#include <torch/nn/module.h>

#include "python/bindings/calls.h"

namespace pipewright::python {

// Returns a C++ module that shares a Python module's tensors, under the same names. It has no forward; the engine needs
// none.
std::shared_ptr<torch::nn::Module> skeleton_of(const py::handle& module);

}  // namespace pipewright::python

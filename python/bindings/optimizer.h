#pragma once

#include "engine/parameters/foreign_optimizer.h"
#include "python/bindings/calls.h"

namespace pipewright::python {

// Wraps a pipewright._optimizer.Adapter for the engine, for the length of one call. Call only while holding the GIL.
std::unique_ptr<torch::optim::Optimizer> adapt_optimizer(const py::object& adapter);

}  // namespace pipewright::python

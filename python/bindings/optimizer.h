#pragma once

#include "engine/parameters/foreign_optimizer.h"
#include "python/bindings/calls.h"

namespace pipewright::python {

// The engine's view, for the length of one call, of a pipewright._optimizer.Adapter. Make it with the GIL.
std::unique_ptr<torch::optim::Optimizer> adapt_optimizer(const py::object& adapter);

}  // namespace pipewright::python

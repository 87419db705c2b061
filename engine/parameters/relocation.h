// Relocation is the only way in which state moves from one plan to another.
#pragma once

#include "engine/parameters/parameter_store.h"

namespace pipewright {

// The call is collective. It copies each parameter, with its gradient and optimizer state, to the
// partitions that hold it under `next` and did not under the store's placement. It then frees all that where it is no
// longer held; a later use there throws `absence(parameter)`. A parameter that is cut, now or next, is joined before
// that and cut after. Only one parameter is whole or in transit at a time.
void relocate(const ParameterStore& store, const Placement& next, const Parts& next_parts, const Optimizers& optimizers,
              absl::FunctionRef<std::string(int parameter)> absence);

// Returns whether the optimizer can update a part of a parameter on its own.
bool is_elementwise(const torch::optim::Optimizer& optimizer);

// These throw an Error for an optimizer that cannot work under this layout. The second returns a digest of which
// parameters each optimizer holds, which must be the same on all ranks.
void check_fits_layout(const ParameterStore& store, const torch::optim::Optimizer& optimizer);
uint64_t check_optimizers(const ParameterStore& store, const Optimizers& optimizers);

}  // namespace pipewright

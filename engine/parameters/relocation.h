// Relocation is the only way in which state moves from one plan to another.
#pragma once

#include "engine/parameters/parameter_store.h"

namespace pipewright {

// The call is collective within a pipeline. It copies each parameter, with its gradient and optimizer state, to the
// partitions that hold it under `next` and did not under the store's placement. It then frees all that where it is no
// longer held; a later use there throws `absence(parameter)`. Only one parameter is in transit at a time.
void relocate(const ParameterStore& store, const Placement& next, const Optimizers& optimizers,
              absl::FunctionRef<std::string(int parameter)> absence);

// Throws an Error for an optimizer that cannot work under this layout. Otherwise it returns a digest of which
// parameters each optimizer holds, which must be the same on all ranks.
uint64_t check_optimizers(const ParameterStore& store, const Optimizers& optimizers);

}  // namespace pipewright

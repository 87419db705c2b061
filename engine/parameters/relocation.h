// The one way in which state goes from one plan to another.
#pragma once

#include "engine/parameters/parameter_store.h"

namespace pipewright {

// Collective within a pipeline. Copies each parameter, with its gradient and what the optimizers keep for it, to the
// partitions that hold it under `next` and did not under the store's placement. Then frees all that where it is no
// longer held; a later use there throws `absence(parameter)`. One parameter is on its way at a time.
void relocate(const ParameterStore& store, const Placement& next, const Optimizers& optimizers,
              absl::FunctionRef<std::string(int parameter)> absence);

// Throws an Error for one that cannot work under this layout. Otherwise returns a digest of which parameters each
// holds, which must be the same on all ranks.
uint64_t check_optimizers(const ParameterStore& store, const Optimizers& optimizers);

}  // namespace pipewright

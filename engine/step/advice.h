// These functions tell the user about problems with the step function: errors in its loss, and warnings.
#pragma once

#include "engine/step/step_totals.h"

namespace pipewright {

// Throws an Error if the loss cannot be trained, or if its terms do not match those of the `open_pools` of earlier,
// accumulated batches. Every rank has the same totals, so all throw or none does.
void check_loss(const StepTotals& totals, bool training, int open_pools);

// Warns, once each, of what makes the step slower than it need be, or makes its result differ from one process's.
void advise(const ParameterStore& store, const RecordedStep& step, const StepTotals& totals);

}  // namespace pipewright

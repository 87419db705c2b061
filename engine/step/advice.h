// These functions tell the user what is wrong or slow about a step, before it runs.
#pragma once

#include "engine/step/step_totals.h"

namespace pipewright {

// Throws an Error, the same on every rank, if the loss cannot be trained or weighted. `earlier` has the parts of the
// batches that this one is accumulated with.
void check_loss(const StepTotals& totals, bool training, const Ledger& earlier);

// Warns once of each thing that costs time, or makes the step differ from the whole batch's.
void advise(const ParameterStore& store, const RecordedStep& step, const StepTotals& totals, bool accumulates,
            const Ledger& earlier);

}  // namespace pipewright

// Where the loss is not derived for the whole batch, it is a weighted mean of the microbatches' own losses. That is so
// for a program that gives its own weight or its own microbatches, under loss_scope=microbatch, and where rows mix
// inside the model.
#pragma once

#include "tracer/recording.h"

namespace pipewright {

// Takes the recorded loss apart into a sum of terms, and gives the recording those terms. A mean cross-entropy, a sum
// that is divided by a known count, and the mean of a selection each get a pool that is weighted by their denominator.
// All other terms go to pool 0, which is weighted by rows. With StepOutput::weight, the whole loss is one term of that
// weight. Returns whether the loss is one plain sum, which such a mean makes too small.
bool weigh_microbatch(Recording& recording);

}  // namespace pipewright

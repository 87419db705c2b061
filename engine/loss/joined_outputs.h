// A program may give its loss as a function of the outputs of all microbatches and all parts; see StepOptions::loss.
#pragma once

#include <span>

#include "engine/loss/tail.h"

namespace pipewright {

// Makes the microbatches' outputs their terms, and returns the tail that hands those to `function`. The function's
// draws come from `random`, which must be the same on all replicas.
Tail tail_of_outputs(JoinedLoss function, RandomKey random, std::span<Recording* const> microbatches);

}  // namespace pipewright

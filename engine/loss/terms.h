// These functions replace a microbatch's recorded loss by the terms that the step takes from it.
#pragma once

#include <vector>

#include "tracer/recording.h"

namespace pipewright {

void begin_terms(Recording& recording, std::vector<double> pool_weights);
// A term whose pool has the weight zero is left out, so that a mean over nothing gives no NaN.
void add_term(Recording& recording, ValueId value, LossTerm term);
// Returns a new known value that is the number 1.
ValueId add_one(Recording& recording);

}  // namespace pipewright

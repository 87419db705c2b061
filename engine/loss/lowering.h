// Many tails only weigh a few means by constants and add them up, as in ce + 0.01 * penalty.mean(). The constants can
// then go into the microbatches' terms, and nothing is left to run or to exchange.
#pragma once

#include <span>

#include "engine/loss/tail.h"

namespace pipewright {

// Returns whether the tail was of that kind. The microbatches have the terms that cut_tail gave them.
bool lower_to_pools(const Tail& tail, std::span<Recording* const> microbatches, const ModelTensors& model);

}  // namespace pipewright

// These functions take a microbatch's loss apart, so that the step's loss can be that of the whole batch.
//
// A mean over the whole batch is not the mean of the microbatches' means unless each is weighted by what it is a mean
// over, and `cross_entropy + 0.1 * penalty` has two such weights. So sums and constant multiples are taken apart. A
// term whose denominator can be seen is weighted by it; any other by rows. A term of weight zero is dropped, because
// its value is 0 / 0.
#pragma once

#include <absl/functional/function_ref.h>

#include <optional>

#include "tracer/recording.h"

namespace pipewright {

// Returns whether the operator is a cross-entropy or NLL loss. `split_loss` may read all but the first input of those.
bool counts_labels(const OperatorInfo& op);

// Sets the recording's terms and pool weights, and its graph's loss terms and roots. A `weight` that is given is used
// for the loss as a whole. `read` gives the contents of a value.
void split_loss(Recording& recording, ValueId loss, std::optional<double> weight, int64_t rows,
                absl::FunctionRef<at::Tensor(ValueId)> read);

}  // namespace pipewright

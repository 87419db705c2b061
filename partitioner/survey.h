// A survey is a trace of a whole batch, with an alternative for each size of microbatch and each tensor-parallel degree
// that a layout may ask for. These functions say which to record, and pick among them.
#pragma once

#include <optional>
#include <vector>

#include "proto/trace.pb.h"

namespace pipewright {

// Returns the rows of the largest part, if a batch is cut into that many.
inline int64_t rows_in_part(int64_t rows, int64_t parts) { return (rows + parts - 1) / parts; }

// These return, in rising order, the sizes and the degrees that the config leaves open on that many ranks. If the
// number of ranks is not known, it is taken to be a power of two.
std::vector<int64_t> sizes_to_survey(const proto::Config& config, int64_t batch_rows, std::optional<int> ranks);
std::vector<int> degrees_to_survey(const proto::Config& config, std::optional<int> ranks);

// Returns the trace and its alternatives as traces of their own, which are ready to plan and cannot be priced again.
std::vector<proto::Trace> unfold(proto::Trace trace);

}  // namespace pipewright

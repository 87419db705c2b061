// These warnings say in what way a step differs from the whole batch's, where that comes from, and what would mend it.
#pragma once

#include <map>

#include "engine/loss/deriver.h"

namespace pipewright {

// Each microbatch, or each part, is computed on its own.
void warn_of_separate_microbatches(const Cause& cause, const LossRequest& request, WarningsByTopic& warnings);
void warn_of_separate_parts(const Cause& cause, const LossRequest& request, WarningsByTopic& warnings);
void warn_of_large_tail(const Cause& cause, int64_t bytes, const LossRequest& request, WarningsByTopic& warnings);
// A mean is over an axis whose length differs between microbatches.
void warn_of_uneven_mean(const Cause& mean, const LossRequest& request, WarningsByTopic& warnings);
// The whole batch could not be recorded.
void warn_of_shared_hook(int anchor, const LossRequest& request, WarningsByTopic& warnings);
void warn_of_unseen_batch(WarningsByTopic& warnings);
// The key is a buffer that the step changes. `is_repeated` says whether a replica calls the step function several times
// for one batch.
void warn_of_buffers(const std::map<int, BufferWrite>& writes, bool is_repeated, const LossRequest& request,
                     WarningsByTopic& warnings);

}  // namespace pipewright

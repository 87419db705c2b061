#include "engine/loss/differences.h"

#include <absl/strings/str_cat.h>

#include "proto/units.h"

namespace pipewright {
namespace {

// One warning about the rows of a batch is enough for a model, since one remedy often mends the rest.
constexpr const char* kRows = "rows";
constexpr std::string_view kAccept = "To accept the difference, set loss_scope=microbatch.";

std::string describe(const Cause& cause, const LossRequest& request) {
  return absl::StrCat(cause.op.empty() ? "the loss" : cause.op, ", ", request.model.describe_place(cause.anchor), ", ",
                      cause.takes_uncut_value
                          ? "takes a value that is not cut with the batch's rows, but changes with them"
                          : "mixes the rows of the batch");
}

constexpr std::string_view kCutIt =
    "If that is a list or a tensor with an item for each row, put it in the batch as a tensor.";

}  // namespace

void warn_of_separate_microbatches(const Cause& cause, const LossRequest& request, WarningsByTopic& warnings) {
  warnings.try_emplace(
      kRows,
      absl::StrCat(describe(cause, request),
                   ". That cannot wait for all microbatches, so it sees one at a time, and the result differs from the "
                   "whole batch's. ",
                   cause.takes_uncut_value
                       ? kCutIt
                       : "If the axis that was cut is time, cut the batch along its own axis, with s(tensor, 1) or "
                         "pw.Axis(tensor, 1).",
                   " Otherwise only microbatches=1 on one replica gives the whole batch's result. ", kAccept));
}

void warn_of_separate_parts(const Cause& cause, const LossRequest& request, WarningsByTopic& warnings) {
  warnings.try_emplace(
      kRows, absl::StrCat(describe(cause, request), ". It sees the rows of one ",
                          request.has_replicas ? "replica" : "accumulated batch",
                          " at a time, so the result differs from the whole batch's. ",
                          cause.takes_uncut_value ? kCutIt
                                                  : "To use all the rows, return them as outputs and give train_step a "
                                                    "`loss` of those.",
                          " ", kAccept));
}

void warn_of_large_tail(const Cause& cause, int64_t bytes, const LossRequest& request, WarningsByTopic& warnings) {
  warnings.try_emplace(kRows, absl::StrCat(describe(cause, request), ". On all the rows at once, the loss would need ",
                                           proto::format_bytes(bytes),
                                           ", so it sees one microbatch at a time, and the result differs from the "
                                           "whole batch's. Reduce each row before the rows meet, or raise "
                                           "memory_limit. ",
                                           kAccept));
}

void warn_of_uneven_mean(const Cause& mean, const LossRequest& request, WarningsByTopic& warnings) {
  warnings.try_emplace(kRows, absl::StrCat(mean.op, ", ", request.model.describe_place(mean.anchor),
                                           ", takes a mean over an axis whose length differs between microbatches, as "
                                           "it does once each is trimmed to its "
                                           "longest row, so the result differs from the whole batch's. Trim the batch "
                                           "before the step, or leave the padding "
                                           "out of the mean with a mask. ",
                                           kAccept));
}

void warn_of_shared_hook(int anchor, const LossRequest& request, WarningsByTopic& warnings) {
  warnings.try_emplace(
      "hook", absl::StrCat("a value ", request.model.describe_place(anchor),
                           " has a hook, and is the same for all rows. The hook sees each microbatch's part of "
                           "its gradient, so unless it is linear, the result differs from the whole batch's. Hook the "
                           "parameter instead."));
}

void warn_of_unseen_batch(WarningsByTopic& warnings) {
  warnings.try_emplace(
      kRows,
      absl::StrCat("the loss may depend on the size of the batch, and the step function could not be recorded on "
                   "the whole batch to find out: it fails there, or reads an activation that would not fit in "
                   "memory. The loss is the mean of the microbatches' own, which may differ from the whole "
                   "batch's. Let the step function take any number of rows, and return what it logs as an "
                   "output. ",
                   kAccept));
}

void warn_of_buffers(const std::map<int, BufferWrite>& writes, bool is_repeated, const LossRequest& request,
                     WarningsByTopic& warnings) {
  for (const auto& [buffer, kind] : writes) {
    const bool differs_by_microbatch = is_repeated && kind != BufferWrite::kAdds;
    if (!differs_by_microbatch && !(request.has_replicas && kind != BufferWrite::kPerCall)) continue;
    warnings.try_emplace(
        "buffer", absl::StrCat("the step function writes to buffer '", request.model.buffers()[buffer].name(), "' ",
                               differs_by_microbatch ? "once for each microbatch"
                                                     : "from the rows of one replica, and each replica keeps its own",
                               ", so it differs from the whole batch's. To avoid that, return what it needs as an "
                               "output, join that with gather_replicas, and write to the buffer between steps."));
  }
}

}  // namespace pipewright

#include "engine/step/advice.h"

#include <absl/strings/str_cat.h>

#include "pipewright/error.h"

namespace pipewright {

void check_loss(const StepTotals& totals, bool training, int open_pools) {
  if (training && totals.any_term && totals.trained_pools.empty()) {
    throw Error(
        "the loss depends on no parameter that requires a gradient, on any replica. Check for a torch::NoGradGuard, a "
        "detach() or a model that is all frozen; to run without gradients, use eval_step.");
  }
  std::set<int> pools = totals.pool_counts;
  if (training && open_pools > 0) pools.insert(open_pools);
  if (pools.size() > 1) {
    throw Error(absl::StrCat("the loss has ", *pools.begin() - 1,
                             " cross-entropies or masked means in one microbatch and ", *pools.rbegin() - 1,
                             " in another, so their weights cannot be matched. Compute every term in every microbatch "
                             "(one without labels is dropped), or return StepOutput::weight."));
  }
}

void advise(const ParameterStore& store, const RecordedStep& step, const StepTotals& totals) {
  const ModelTensors& model = *store.tensors();
  if (step.first_read) {
    store.mesh().warn_once("read",
                           absl::StrCat("the step function reads an activation (item, nonzero, a boolean index) ",
                                        model.describe_place(*step.first_read),
                                        ". That costs an extra forward pass up to there. If the number is only for "
                                        "logging, return it in StepOutput::tensors."));
  }
  if (totals.microbatches < 2) return;
  if (step.first_batch_norm) {
    store.mesh().warn_once("batch norm",
                           absl::StrCat("batch norm, ", model.describe_place(*step.first_batch_norm),
                                        ", takes its statistics over one microbatch at a time, not the whole batch."));
  }
  if (step.loss_is_sum) {
    store.mesh().warn_once(
        "sum",
        "the loss is a sum, but the step's loss is a mean over microbatches, so it is smaller than the "
        "sum over the whole batch. Return a mean, and StepOutput::weight if it is not one over rows.");
  }
}

}  // namespace pipewright

#include "engine/step/advice.h"

#include <absl/strings/str_cat.h>

#include "pipewright/error.h"
#include "proto/config.h"

namespace pipewright {
namespace {

bool has_several_forms(const StepTotals& totals, const Ledger& earlier) {
  std::set<uint64_t> forms;
  for (const Part* part : earlier) forms.insert(part->form);
  for (const Part& part : totals.parts) {
    if (part.rows > 0) forms.insert(part.form);
  }
  return forms.size() > 1;
}

}  // namespace

void check_loss(const StepTotals& totals, bool training, const Ledger& earlier) {
  if (training && totals.any_term && !totals.any_trained_term) {
    throw Error(
        "the loss depends on no parameter that requires a gradient, on any replica. Check for a torch::NoGradGuard, a "
        "detach() or a model that is all frozen; to run without gradients, use eval_step.");
  }
  std::set<int> pools = totals.pool_counts;
  for (const Part* part : earlier) {
    if (part->form == 0 && !part->is_apart) pools.insert(static_cast<int>(part->totals.size()));
  }
  if (pools.size() > 1) {
    throw Error(absl::StrCat("the loss has ", *pools.begin() - 1,
                             " cross-entropies or masked means in one microbatch and ", *pools.rbegin() - 1,
                             " in another, so their weights cannot be matched. Compute every term in every microbatch "
                             "(one without labels is dropped), or return StepOutput::weight."));
  }
}

void advise(const ParameterStore& store, const RecordedStep& step, const StepTotals& totals, bool accumulates,
            const Ledger& earlier) {
  const ModelTensors& model = *store.tensors();
  Mesh& mesh = store.mesh();
  if (step.first_read) {
    mesh.warn_once("read", absl::StrCat("the step function reads an activation (item, nonzero, a boolean index) ",
                                        model.describe_place(*step.first_read),
                                        ". That costs an extra forward pass up to there. If the number is only for "
                                        "logging, return it in StepOutput::tensors."));
  }
  if (step.not_static != nullptr) {
    mesh.warn_once("static", absl::StrCat("static_mode has no effect, because the step function ", step.not_static,
                                          ". Every microbatch is recorded, and the result is the same."));
  }
  for (size_t i = 0; !store.has_mixed_precision() && i < totals.trained.size(); ++i) {
    if (!totals.trained[i] || !is_16_bit(model.parameters()[i].tensor.scalar_type())) continue;
    mesh.warn_once("16 bits", absl::StrCat("parameter '", model.parameters()[i].name(),
                                           "' is trained in 16 bits, so an update of less than about a thousandth of "
                                           "a weight is lost. Set bf16=true or fp16=true, which keep fp32 masters."));
    break;
  }
  // A batch that the program has cut itself, or that is too small to cut, has no use for the advice.
  const bool may_cut_more =
      !totals.depends_on_microbatches && std::ssize(step.microbatches) == mesh.config().microbatches();
  for (const std::string& warning : proto::warnings(mesh.config(), may_cut_more)) mesh.warn_once(warning, warning);

  if (totals.microbatches < 2 && !accumulates) return;
  for (const auto& [topic, message] : totals.warnings) mesh.warn_once(topic, message);
  if (mesh.config().loss_scope() != proto::Config::REPLICA && has_several_forms(totals, earlier)) {
    mesh.warn_once("rows",
                   "the loss is put together in different ways on different replicas or in accumulated batches, so "
                   "there is no one loss of the whole batch. Each kind is taken over its own rows, and the kinds are "
                   "averaged by their rows. To weigh them yourself, return StepOutput::weight.");
  }
  if (totals.constants_differ) {
    mesh.warn_once(
        "rows",
        "a number in the loss differs between replicas, and is no count of their rows. Each uses its own, so "
        "the result differs from the whole batch's. If it comes from the batch or from item(), keep it a "
        "tensor. To accept the difference, set loss_scope=microbatch.");
  }
  const std::optional<int> synchronized =
      totals.synchronizes_norms && !accumulates ? std::nullopt : step.first_synchronized_norm;
  if (step.first_batch_norm || synchronized) {
    mesh.warn_once(
        "batch norm",
        absl::StrCat("batch norm, ", model.describe_place(step.first_batch_norm.value_or(synchronized.value_or(-1))),
                     ", takes its statistics over one microbatch at a time, not the whole batch. "
                     "SyncBatchNorm takes them over all replicas if each has one microbatch, and group norm "
                     "needs none."));
  }
  if (step.loss.is_averaged_sum && totals.microbatches > 1) {
    mesh.warn_once("sum",
                   "the loss is a sum, but with Microbatches or loss_scope=microbatch the step's loss is a mean over "
                   "microbatches, so it is smaller than the sum over the whole batch. Return a mean, and "
                   "StepOutput::weight if it is not one over rows.");
  }
}

}  // namespace pipewright

#include "engine/stepper.h"

#include <ATen/ATen.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <chrono>

#include "engine/planning.h"
#include "engine/transport/exchange.h"
#include "partitioner/planner.h"

namespace pipewright {
namespace {

Pass prepare_pass(const ModelCore& core, std::vector<Microbatch> microbatches, const std::set<int>& states,
                  size_t pools) {
  std::vector<Program*> programs;
  for (const Microbatch& microbatch : microbatches) {
    if (std::ranges::find(programs, microbatch.program.get()) == programs.end())
      programs.push_back(microbatch.program.get());
  }
  place(programs, core.placement());
  Pass pass{.microbatches = std::move(microbatches), .pools = pools};
  for (const int buffer : states) pass.states[buffer] = core.tensors()->buffers()[buffer].tensor.clone();
  return pass;
}

}  // namespace

StepResult Stepper::train(const Binder& bind, StepOptions options) {
  const CallScope scope;
  Claim claim = core_.claim(options.accumulate ? Call::kAccumulate : Call::kTrainStep);
  const std::vector<bool> trainable = core_.tensors()->trainable();
  claim.arguments = Digest().add_all(trainable).value();
  claim.arguments_are = "parameters frozen";
  StepResult result = step(scope, claim, key_for(Call::kTrainStep, train_steps_), bind,
                           [&](const Pass& pass, const StepTotals& totals) {
                             return train_pass(pass, totals, trainable, !options.accumulate);
                           });
  ++train_steps_;
  return result;
}

StepResult Stepper::evaluate(const Binder& bind) {
  const CallScope scope;
  const Claim claim = core_.claim(Call::kEvalStep);
  if (core_.buffers_differ()) {
    agree(core_.job(), claim);
    core_.job().or_end([&] { core_.align_buffers(); });
  }
  StepResult result = step(scope, claim, key_for(Call::kEvalStep, eval_steps_), bind,
                           [&](const Pass& pass, const StepTotals&) { return run_pass(pass, nullptr); });
  ++eval_steps_;
  return result;
}

NamedTensors Stepper::run(const std::function<NamedTensors()>& code) {
  const CallScope scope;
  StepContext context(core_.tensors(), shapes_, /*training=*/false);
  NamedTensors outputs = record_and_run(core_, context, scope, key_for(Call::kRun, runs_), code);
  context.buffers.keep();
  ++runs_;
  return outputs;
}

StepResult Stepper::step(const CallScope& scope, const Claim& claim, RandomKey random, const Binder& bind,
                         const Execute& execute) {
  const auto start = std::chrono::steady_clock::now();
  const bool training = claim.call != Call::kEvalStep;
  Job& job = core_.job();
  StepContext context(core_.tensors(), shapes_, training);
  RecordedStep recorded = record_step(core_, context, scope, claim, random, bind);
  const StepTotals totals = job.or_end([&] { return total_over_replicas(core_, recorded, context.buffers.changed()); });
  check(totals, training);

  StepResult result;
  result.done_ = !totals.any_batch;
  if (totals.microbatches > 0 && (!core_.plan() || (training && !plan_is_final_))) {
    proto::Plan plan = agree_on_plan(core_, recorded, totals.largest);
    job.or_end([&] { core_.adopt(std::move(plan)); });
    plan_is_final_ = training;
  }
  if (!core_.plan() || (training && !plan_is_final_)) return result;
  advise(recorded, totals);

  job.or_end([&] {
    const Pass pass =
        prepare_pass(core_, std::move(recorded.microbatches), context.buffers.states(), totals.weights.size());
    result.overhead_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    const GeneratorGuard generator;
    share(pass, execute(pass, totals), totals, result);
  });
  context.buffers.keep();
  for (const int buffer : totals.changed_buffers) core_.note_changed_buffer(buffer);
  return result;
}

// Every rank has the same totals, so all throw or none does.
void Stepper::check(const StepTotals& totals, bool training) const {
  if (training && totals.any_term && totals.trained_pools.empty()) {
    throw Error(
        "the loss depends on no parameter that requires a gradient, on any replica. Check for a torch::NoGradGuard, a "
        "detach() or a model that is all frozen; to run without gradients, use eval_step.");
  }
  const bool continues = training && sum_;
  std::set<int> pools = totals.pool_counts;
  if (continues && sum_->pools() > 0) pools.insert(sum_->pools());
  if (pools.size() > 1) {
    throw Error(absl::StrCat("the loss has ", *pools.begin() - 1,
                             " cross-entropies or masked means in one microbatch and ", *pools.rbegin() - 1,
                             " in another, so their weights cannot be matched. Compute every term in every microbatch "
                             "(one without labels is dropped), or return StepOutput::weight."));
  }
  for (int parameter = 0; continues && parameter < std::ssize(totals.trained); ++parameter) {
    if (!totals.trained[parameter] || buckets_.value().holds(parameter)) continue;
    throw Error(absl::StrCat("parameter '", core_.tensors()->parameters()[parameter].name(),
                             "' was unfrozen between accumulated batches. Do that after the closing train_step."));
  }
}

StepProducts Stepper::train_pass(const Pass& pass, const StepTotals& totals, std::vector<bool> trainable,
                                 bool closing) {
  if (!sum_) {
    // A step function may unfreeze a parameter for a while.
    for (size_t i = 0; i < trainable.size(); ++i) trainable[i] = trainable[i] || totals.trained[i];
    if (!buckets_ || !buckets_->fits(trainable)) {
      const auto bytes = static_cast<int64_t>(core_.config().bucket_cap_mb() * (1 << 20));
      buckets_.emplace(*core_.tensors(), core_.placement(), core_.layout(), core_.job(), bytes, std::move(trainable));
    }
    sum_.emplace(*buckets_, core_.site());
  }
  absl::Cleanup end_sum = [&] { sum_.reset(); };
  const RunPass run = std::bind_front(&Stepper::run_pass, this);
  if (closing) return sum_->close(pass, totals, run);
  StepProducts products = sum_->add(pass, totals, run);
  std::move(end_sum).Cancel();
  return products;
}

StepProducts Stepper::run_pass(const Pass& pass, const Backward* backward) {
  const auto count = static_cast<int>(pass.microbatches.size());
  const Schedule schedule =
      make_schedule(core_.plan().value(), links_of(pass.microbatches), count, backward != nullptr);
  StepProducts products{std::vector<double>(pass.pools), std::vector<NamedTensors>(count), pass.states};
  execute(core_.site(), core_.job(), schedule.ranks[core_.partition()], pass.microbatches, backward, products);
  return products;
}

// Outputs and buffers go to every rank of the pipeline, and the loss to every rank of the job.
void Stepper::share(const Pass& pass, StepProducts products, const StepTotals& totals, StepResult& result) {
  std::vector<Shared> shared;
  std::map<int, int> buffer_owners;
  for (size_t i = 0; i < pass.microbatches.size(); ++i) {
    const Program& program = *pass.microbatches[i].program;
    const auto owner = [&](ValueId value) {
      return core_.placement().partition_of(std::max(program.stage_of[value], 0));
    };
    for (const auto& [name, value] : program.graph.outputs) {
      const at::Tensor copy = at::empty(program.graph.type(value).sizes, program.graph.type(value).dtype);
      if (owner(value) == core_.partition()) copy.copy_(std::exchange(products.outputs[i].at(name), {}).to_dense());
      result.tensors_[name].push_back(copy);
      shared.push_back({copy, owner(value)});
    }
    for (const auto& [buffer, value] : program.graph.states) buffer_owners[buffer] = owner(value);
  }
  for (const auto& [buffer, owner] : buffer_owners) {
    const at::Tensor& tensor = core_.tensors()->buffers()[buffer].tensor;
    if (owner == core_.partition()) tensor.copy_(products.states.at(buffer));
    shared.push_back({tensor, owner});
  }
  broadcast_all(core_.pipeline(), shared);

  // One more element, so that no rank leaves a step that has failed on another.
  products.loss_sums.push_back(0);
  core_.job().world().sum(at::from_blob(products.loss_sums.data(), {std::ssize(products.loss_sums)}, at::kDouble))();
  for (size_t pool = 0; pool < totals.weights.size(); ++pool) {
    if (totals.weights[pool] > 0) result.loss_ += products.loss_sums[pool] / totals.weights[pool];
    if (pool <= 1) result.weight_ = totals.weights[pool];
  }
  result.has_rows_ = !pass.microbatches.empty();
}

void Stepper::advise(const RecordedStep& step, const StepTotals& totals) {
  const ModelTensors& model = *core_.tensors();
  if (step.first_read) {
    core_.warn_once("read", absl::StrCat("the step function reads an activation (item, nonzero, a boolean index) ",
                                         model.describe_place(*step.first_read),
                                         ". That costs an extra forward pass up to there. If the number is only for "
                                         "logging, return it in StepOutput::tensors."));
  }
  if (totals.microbatches < 2) return;
  if (step.first_batch_norm) {
    core_.warn_once("batch norm",
                    absl::StrCat("batch norm, ", model.describe_place(*step.first_batch_norm),
                                 ", takes its statistics over one microbatch at a time, not the whole batch."));
  }
  if (step.loss_is_sum) {
    core_.warn_once("sum",
                    "the loss is a sum, but the step's loss is a mean over microbatches, so it is smaller than the "
                    "sum over the whole batch. Return a mean, and StepOutput::weight if it is not one over rows.");
  }
}

RandomKey Stepper::key_for(Call call, uint64_t count) const {
  return core_.seed().child(static_cast<uint64_t>(call)).child(count).child(core_.replica());
}

}  // namespace pipewright

#include "engine/stepper.h"

#include <ATen/ATen.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

#include "engine/relocation.h"
#include "engine/transport/exchange.h"
#include "engine/update/clipping.h"
#include "engine/update/optimizer_state.h"
#include "engine/update/optimizer_step.h"
#include "partitioner/expectations.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

constexpr size_t kMostSchedules = 64;

Pass prepare_pass(const ModelCore& core, std::vector<Microbatch> microbatches, const std::set<int>& states) {
  std::vector<Program*> programs;
  for (const Microbatch& microbatch : microbatches) {
    if (std::ranges::find(programs, microbatch.program.get()) == programs.end())
      programs.push_back(microbatch.program.get());
  }
  place(programs, core.placement());
  Pass pass{.microbatches = std::move(microbatches)};
  for (const int buffer : states)
    pass.states[buffer] = upload(core.tensors()->buffers()[buffer].tensor.clone(), core.device().get());
  return pass;
}

}  // namespace

Stepper::Stepper(ModelCore& core) : core_(core) {
  if (core.config().stop_on_signal()) stop_signal_.emplace();
  if (core.config().fp16()) progress_.loss_scale.emplace();
}

StepResult Stepper::train(const Binder& bind, StepOptions options) {
  const CallScope scope;
  Claim claim = core_.claim(options.accumulate ? Call::kAccumulate : Call::kTrainStep);
  core_.take_up_resizing(claim, has_trained());
  const std::vector<bool> trainable = core_.tensors()->trainable();
  claim.arguments = Digest().add_all(trainable).value();
  claim.arguments_are = "parameters frozen";
  StepResult result = step(scope, claim, key_for(Call::kTrainStep, progress_.train_steps), bind,
                           [&](const Pass& pass, const StepTotals& totals) {
                             return train_pass(pass, totals, trainable, !options.accumulate);
                           });
  ++progress_.train_steps;
  if (!options.accumulate && core_.layout().partitions() > 1 && is_watched()) sample_.emplace(*core_.tensors());
  return result;
}

StepResult Stepper::evaluate(const Binder& bind) {
  const CallScope scope;
  Claim claim = core_.claim(Call::kEvalStep);
  core_.take_up_resizing(claim, has_trained());
  if (core_.buffers_differ()) {
    agree(core_.job(), claim);
    core_.job().or_end([&] { core_.align_buffers(); });
  }
  StepResult result = step(scope, claim, key_for(Call::kEvalStep, progress_.eval_steps), bind,
                           [&](const Pass& pass, const StepTotals&) { return run_pass(pass, nullptr); });
  ++progress_.eval_steps;
  return result;
}

NamedTensors Stepper::run(const std::function<NamedTensors()>& code) {
  const CallScope scope;
  StepContext context(core_.tensors(), shapes_, /*training=*/false);
  context.is_unbounded = true;
  NamedTensors outputs = record_and_run(core_, context, scope, key_for(Call::kRun, progress_.runs), code);
  context.buffers.keep();
  ++progress_.runs;
  return outputs;
}

void Stepper::prepare(const Binder& bind, const Optimizers& optimizers) {
  const CallScope scope;
  Claim claim = core_.claim(Call::kPrepare);
  core_.take_up_resizing(claim, has_trained());
  claim.arguments_are = "optimizers (make them from the module's parameters()) or parameters frozen";
  claim.attempt([&] {
    if (accumulating())
      throw Error("prepare cannot come between accumulated batches. Call it after the closing train_step.");
    claim.arguments = Digest(check_optimizers(core_, optimizers)).add_all(core_.tensors()->trainable()).value();
    check_state_follows(optimizers);
  });
  StepContext context(core_.tensors(), shapes_, /*training=*/true);
  const RecordedStep recorded =
      record_step(core_, context, scope, claim, key_for(Call::kTrainStep, progress_.train_steps), bind);
  const StepTotals totals = core_.job().or_end([&] { return total_over_replicas(core_, recorded, {}); });
  if (totals.microbatches == 0)
    throw Error("prepare was given no rows on any replica. Pass the largest batch expected.");
  replan({Call::kPrepare, recorded, totals, optimizers});
}

double Stepper::clip(double max_norm) {
  sample_.reset();
  return clip_gradients(*core_.tensors(), core_.placement(), core_.pipeline(), core_.device(), max_norm);
}

bool Stepper::update(torch::optim::Optimizer& optimizer) {
  if (log_) log_->begin_update();
  if (const auto sample = std::exchange(sample_, std::nullopt)) shrunk_ = sample->has_shrunk();
  move_state_to_parameters(optimizer);
  if (!overflowed_) core_.shares() ? core_.shares()->step(*core_.tensors(), optimizer) : step_optimizer(optimizer);
  for (const at::Tensor& parameter : parameters_of(optimizer)) parameter.mutable_grad().reset();
  note_state(optimizer);
  if (log_) std::exchange(log_, std::nullopt)->publish(core_);
  return !overflowed_;
}

void Stepper::replan(const PlanRequest& request) {
  proto::Plan plan = agree_on_plan(core_, request);
  core_.job().or_end([&] { adopt(std::move(plan), request.optimizers); });
}

void Stepper::adopt(proto::Plan plan, const Optimizers& optimizers) {
  sample_.reset();
  buckets_.reset();
  schedules_.clear();
  log_.reset();
  core_.adopt(std::move(plan), optimizers);
  for (torch::optim::Optimizer& optimizer : optimizers) note_state(optimizer);
}

void Stepper::note_state(torch::optim::Optimizer& optimizer) {
  const auto options = options_by_parameter(*core_.tensors(), optimizer);
  for (int index = 0; index < std::ssize(options); ++index) {
    if (options[index] == nullptr) continue;
    const at::Tensor& parameter = core_.tensors()->parameters()[index].tensor;
    // Adagrad makes its state when it is constructed, and `resume` may come before the parameters are spread.
    if (lacks_contents(parameter) && core_.plan_is_final()) erase_state(optimizer, parameter);
    state_bytes_.erase(index);
    if (!has_state(optimizer, parameter)) continue;
    const TensorType type = TensorType::of(parameter);
    state_bytes_[index] =
        state_tensors(*options[index]) * (core_.shares() ? core_.shares()->type_of(type) : type).bytes();
  }
}

void Stepper::check_state_follows(const Optimizers& optimizers) const {
  std::map<int, int64_t> left_behind = state_bytes_;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    read_states(optimizer);  // It throws now, while a failure does not end the job.
    const auto options = options_by_parameter(*core_.tensors(), optimizer);
    std::erase_if(left_behind, [&](const auto& entry) { return options[entry.first] != nullptr; });
  }
  if (left_behind.empty()) return;
  throw Error(absl::StrCat("an optimizer has state for '",
                           core_.tensors()->parameters()[left_behind.begin()->first].name(),
                           "', which would be left behind if that moved. Pass the optimizer to prepare."));
}

int64_t Stepper::resident_bytes(const Pass& pass) const {
  int64_t bytes = (buckets_ ? buckets_->bytes() : 0) + known_bytes(pass.microbatches);
  for (const auto& [parameter, state] : state_bytes_) bytes += state;
  for (const auto* entries : {&core_.tensors()->parameters(), &core_.tensors()->buffers()}) {
    for (const auto& [tensor, names] : *entries) bytes += lacks_contents(tensor) ? 0 : TensorType::of(tensor).bytes();
  }
  return bytes;
}

StepResult Stepper::step(const CallScope& scope, const Claim& claim, RandomKey random, const Binder& bind,
                         const Execute& execute) {
  const Stopwatch watch;
  const bool training = claim.call != Call::kEvalStep;
  Job& job = core_.job();
  StepContext context(core_.tensors(), shapes_, training);
  RecordedStep recorded = record_step(core_, context, scope, claim, random, bind);
  const StepTotals totals = job.or_end([&] { return total_over_replicas(core_, recorded, context.buffers.changed()); });
  check(totals, training);

  StepResult result;
  result.done_ = !totals.any_batch;
  if (totals.microbatches > 0 && (!core_.plan() || (training && !core_.plan_is_final()))) {
    const Optimizers unknown;
    replan({claim.call, recorded, totals, unknown});
  }
  if (!core_.plan() || (training && !core_.plan_is_final())) return result;
  advise(recorded, totals);

  job.or_end([&] {
    const Pass pass = prepare_pass(core_, std::move(recorded.microbatches), context.buffers.states());
    result.overhead_seconds_ = watch.seconds();
    log_.reset();
    if (claim.call == Call::kTrainStep) ++closed_steps_;
    if (claim.call == Call::kTrainStep && is_watched() && !core_.config().report_dir().empty()) {
      log_.emplace(closed_steps_, result.overhead_seconds_, resident_bytes(pass), core_.device().get());
    }
    const GeneratorGuard generator;
    share(pass, execute(pass, totals), totals, result);
    if (log_) log_->end_train_step();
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
  sample_.reset();
  if (!sum_) {
    // A step function may unfreeze a parameter for a while.
    for (size_t i = 0; i < trainable.size(); ++i) trainable[i] = trainable[i] || totals.trained[i];
    if (!buckets_ || !buckets_->fits(trainable)) {
      const auto bytes = static_cast<int64_t>(core_.config().bucket_cap_mb() * (1 << 20));
      buckets_.emplace(*core_.tensors(), core_.placement(), core_.layout(), core_.partition(), core_.device(), bytes,
                       std::move(trainable));
    }
    sum_.emplace(*buckets_, core_.site(),
                 progress_.loss_scale ? std::optional(progress_.loss_scale->scale) : std::nullopt);
  }
  absl::Cleanup end_sum = [&] { sum_.reset(); };
  const RunPass run = std::bind_front(&Stepper::run_pass, this);
  StepProducts products = closing ? sum_->close(pass, totals, run) : sum_->add(pass, totals, run);
  if (!closing) std::move(end_sum).Cancel();
  if (closing && progress_.loss_scale) {
    overflowed_ = !progress_.loss_scale->review(sum_->squares(), core_.job().world());
    if (overflowed_ && progress_.loss_scale->scale < 1) {
      core_.warn_once("overflow",
                      "gradients overflow under fp16 even without a loss scale, so updates are being skipped. Look for "
                      "a NaN in the data, lower the learning rate, or use bf16.");
    }
  }
  return products;
}

StepProducts Stepper::run_pass(const Pass& pass, const Backward* backward) {
  const auto count = static_cast<int>(pass.microbatches.size());
  if (schedules_.size() >= kMostSchedules) schedules_.clear();
  const auto [entry, fresh] = schedules_.try_emplace({links_of(pass.microbatches), count, backward != nullptr});
  auto& [key, actions] = *entry;
  if (fresh)
    actions =
        make_schedule(core_.plan().value(), std::get<0>(key), count, backward != nullptr).ranks[core_.partition()];

  StepProducts products{{}, std::vector<NamedTensors>(count), pass.states};
  const OnComputed note = [&](const Action& action, double seconds) { log_->add(action, seconds); };
  execute(core_.site(), core_.job(), actions, pass.microbatches, backward, products, log_ ? note : nullptr);
  return products;
}

// Outputs and buffers go to every rank of the pipeline, and the loss to every rank of the job.
void Stepper::share(const Pass& pass, StepProducts products, const StepTotals& totals, StepResult& result) {
  std::vector<Shared> shared;
  std::map<int, int> buffer_owners;
  for (size_t i = 0; i < pass.microbatches.size(); ++i) {
    const Program& program = *pass.microbatches[i].program;
    const auto owner = [&](ValueId value) { return core_.placement().partition_of(program.owner_of(value)); };
    for (const auto& [name, value] : program.graph.outputs) {
      const at::Tensor copy = program.graph.type(value).empty();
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

  std::vector<double> sums(totals.weights.size());
  for (const auto& [pool, factor, value] : products.losses) sums[pool] += factor * value.item<double>();
  // With these last elements there is always a sum, so no rank leaves a step that has failed on another.
  sums.push_back(shrunk_.defined() ? std::exchange(shrunk_, {}).item<double>() : 0);
  sums.push_back(stop_signal_ && stop_signal_->came() ? 1 : 0);
  core_.job().world().sum(at::from_blob(sums.data(), {std::ssize(sums)}, at::kDouble))();
  for (size_t pool = 0; pool < totals.weights.size(); ++pool) {
    if (totals.weights[pool] > 0) result.loss_ += sums[pool] / totals.weights[pool];
    if (pool <= 1) result.weight_ = totals.weights[pool];
  }
  result.stop_requested_ = sums.back() > 0;
  result.has_rows_ = !pass.microbatches.empty();
  if (sums[totals.weights.size()] > 0) {
    core_.warn_once("clipping",
                    "the program scaled the gradients down before an update. If that was LibTorch's clip_grad_norm_, "
                    "each rank clipped by the norm of its own part, which is wrong. Call model.clip_grad_norm.");
  }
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
  static_assert(Call::kTrainStep == Call{3} && Call::kEvalStep == Call{5} && Call::kRun == Call{6});
  return core_.seed().child(static_cast<uint64_t>(call)).child(count).child(core_.replica());
}

}  // namespace pipewright

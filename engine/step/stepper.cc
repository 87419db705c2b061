#include "engine/step/stepper.h"

#include <ATen/ATen.h>

#include "engine/parameters/relocation.h"
#include "engine/planning/planning.h"
#include "engine/step/advice.h"

namespace pipewright {

Stepper::Stepper(ParameterStore& store) : store_(store), mesh_(store.mesh()) {
  if (mesh_.config().stop_on_signal()) stop_signal_.emplace();
  if (mesh_.config().fp16()) progress_.loss_scale.emplace();
}

StepResult Stepper::step(const CallScope& scope, const Claim& claim, RandomKey random, const BindBatch& bind,
                         const Execute& execute) {
  const Stopwatch watch;
  const bool training = claim.call != Call::kEvalStep;

  // The ranks record and agree. A mistake of the user's is an Error on all of them, and the job goes on.
  StepContext context(store_.tensors(), shapes_, training);
  RecordedStep recorded = record_step(store_, compiler_, context, scope, claim, random, bind);
  const StepTotals totals = total_over_replicas(store_, recorded, context.buffers.changed());
  check_loss(totals, training, accumulator_.open_pools());
  if (training) accumulator_.check_can_add(totals);

  // The first step that has any rows makes the plan.
  StepResultBuilder result(store_, totals);
  if (totals.microbatches > 0 && !has_plan_for(training)) replan(claim.call, recorded, totals, {});
  if (!has_plan_for(training)) return std::move(result).build();
  advise(store_, recorded, totals);

  // The batch runs. From here on tensors move between ranks, so a failure ends the job.
  mesh_.job().abort_on_error([&] {
    const ReadyBatch batch = make_ready(std::move(recorded), context.buffers.states());
    const double overhead_seconds = watch.seconds();
    result.set_overhead(overhead_seconds);
    begin_log(claim.call, batch, overhead_seconds);
    const GeneratorGuard generator;
    share(batch, execute(batch, totals), result);
    if (log_) log_->end_train_step();
  });
  context.buffers.keep();
  for (const int buffer : totals.changed_buffers) store_.note_changed_buffer(buffer);
  return std::move(result).build();
}

StepResult Stepper::train(const BindBatch& bind, StepOptions options) {
  const CallScope scope;
  Claim claim = begin_call(options.accumulate ? Call::kAccumulate : Call::kTrainStep);
  const std::vector<bool> trainable = store_.tensors()->trainable();
  claim.arguments = Digest().add_all(trainable).value();
  claim.arguments_are = "parameters frozen";
  const auto execute = [&](const ReadyBatch& batch, const StepTotals& totals) {
    updater_.stop_watching();
    return accumulator_.add(batch, totals, trainable, !options.accumulate, std::bind_front(&Stepper::run_batch, this));
  };
  StepResult result = step(scope, claim, key_for(Call::kTrainStep, progress_.train_steps), bind, execute);
  ++progress_.train_steps;
  if (!options.accumulate && mesh_.layout().partitions() > 1 && is_watched()) updater_.watch_gradients();
  return result;
}

StepResult Stepper::evaluate(const BindBatch& bind) {
  const CallScope scope;
  const Claim claim = begin_call(Call::kEvalStep);
  if (store_.buffers_differ()) {
    agree(mesh_.job(), claim);
    mesh_.job().abort_on_error([&] { store_.align_buffers(); });
  }
  const auto execute = [&](const ReadyBatch& batch, const StepTotals&) { return run_batch(batch, nullptr); };
  StepResult result = step(scope, claim, key_for(Call::kEvalStep, progress_.eval_steps), bind, execute);
  ++progress_.eval_steps;
  return result;
}

NamedTensors Stepper::run(const std::function<NamedTensors()>& code) {
  const CallScope scope;
  StepContext context(store_.tensors(), shapes_, /*training=*/false);
  context.is_unbounded = true;
  NamedTensors outputs = record_and_run(store_, context, scope, key_for(Call::kRun, progress_.runs), code);
  context.buffers.keep();
  ++progress_.runs;
  return outputs;
}

void Stepper::prepare(const BindBatch& bind, const Optimizers& optimizers) {
  const CallScope scope;
  Claim claim = begin_call(Call::kPrepare);
  claim.arguments_are = "optimizers (make them from the module's parameters()) or parameters frozen";
  claim.attempt([&] {
    if (accumulating())
      throw Error("prepare cannot come between accumulated batches. Call it after the closing train_step.");
    claim.arguments = Digest(check_optimizers(store_, optimizers)).add_all(store_.tensors()->trainable()).value();
    updater_.check_state_follows(optimizers);
  });
  StepContext context(store_.tensors(), shapes_, /*training=*/true);
  const RecordedStep recorded =
      record_step(store_, compiler_, context, scope, claim, key_for(Call::kTrainStep, progress_.train_steps), bind);
  const StepTotals totals = total_over_replicas(store_, recorded, {});
  if (totals.microbatches == 0)
    throw Error("prepare was given no rows on any replica. Pass the largest batch expected.");
  replan(Call::kPrepare, recorded, totals, optimizers);
}

bool Stepper::update(torch::optim::Optimizer& optimizer) {
  if (log_) log_->begin_update();
  updater_.update(optimizer, /*skip=*/accumulator_.overflowed());
  if (log_) std::exchange(log_, std::nullopt)->publish(mesh_, store_.plan().value());
  return !accumulator_.overflowed();
}

void Stepper::adopt(proto::Plan plan, const Optimizers& optimizers) {
  updater_.stop_watching();
  accumulator_.forget_plan();
  runner_.forget_plan();
  compiler_.forget_placement();
  log_.reset();
  store_.adopt(std::move(plan), optimizers);
  for (torch::optim::Optimizer& optimizer : optimizers) updater_.note_state(optimizer);
}

Claim Stepper::begin_call(Call call) {
  Claim claim = mesh_.claim(call);
  store_.take_up_resizing(claim, /*has_trained=*/accumulator_.has_buckets() || updater_.has_state());
  return claim;
}

void Stepper::replan(Call call, const RecordedStep& step, const StepTotals& totals, const Optimizers& optimizers) {
  proto::Plan plan = agree_on_plan(
      store_, {call, step.microbatches, step.as_recorded, totals.microbatches, totals.largest, optimizers});
  mesh_.job().abort_on_error([&] { adopt(std::move(plan), optimizers); });
}

ReadyBatch Stepper::make_ready(RecordedStep step, const std::set<int>& states) {
  ReadyBatch batch{std::move(step.microbatches)};
  compiler_.place(batch.microbatches, store_.placement());
  for (const int buffer : states)
    batch.states[buffer] = upload(store_.tensors()->buffers()[buffer].tensor.clone(), mesh_.device().get());
  return batch;
}

void Stepper::begin_log(Call call, const ReadyBatch& batch, double overhead_seconds) {
  log_.reset();
  if (call != Call::kTrainStep) return;
  ++closed_steps_;
  if (!is_watched() || mesh_.config().report_dir().empty()) return;
  const int64_t resident_bytes =
      store_.bytes() + accumulator_.bytes() + updater_.state_bytes() + known_bytes(batch.microbatches);
  log_.emplace(closed_steps_, overhead_seconds, resident_bytes, mesh_.device().get());
}

BatchResults Stepper::run_batch(const ReadyBatch& batch, const Backward* backward) {
  if (!log_) return runner_.run(batch, backward, nullptr);
  return runner_.run(batch, backward, [&](const Action& action, double seconds) { log_->add(action, seconds); });
}

void Stepper::share(const ReadyBatch& batch, BatchResults results, StepResultBuilder& result) {
  result.share_tensors(batch, results);
  const StepResultBuilder::Flags own{updater_.take_clipped_by_user(), stop_signal_ && stop_signal_->came()};
  if (result.share_loss(results, own).clipped_by_user) {
    mesh_.warn_once("clipping",
                    "the program scaled the gradients down before an update. If that was LibTorch's clip_grad_norm_, "
                    "each rank clipped by the norm of its own part, which is wrong. Call model.clip_grad_norm.");
  }
}

RandomKey Stepper::key_for(Call call, uint64_t count) const {
  static_assert(Call::kTrainStep == Call{3} && Call::kEvalStep == Call{5} && Call::kRun == Call{6});
  return mesh_.seed().child(static_cast<uint64_t>(call)).child(count).child(mesh_.replica());
}

}  // namespace pipewright

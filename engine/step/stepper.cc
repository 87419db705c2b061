#include "engine/step/stepper.h"

#include <ATen/ATen.h>

#include "engine/parameters/foreign_optimizer.h"
#include "engine/parameters/relocation.h"
#include "engine/planning/planning.h"
#include "engine/step/advice.h"
#include "engine/step/kept_tensors.h"
#include "engine/step/plan_request.h"
#include "engine/step/surveyor.h"
#include "engine/step/verification.h"
#include "tensors/transfers.h"

namespace pipewright {

Stepper::Stepper(ParameterStore& store, proto::Config given)
    : store_(store), mesh_(store.mesh()), given_(std::move(given)) {
  if (mesh_.config().stop_on_signal()) stop_signal_.emplace();
  if (mesh_.config().fp16()) progress_.loss_scale.emplace();
}

StepResult Stepper::step(const CallScope& scope, StepRequest request, Compiler& compiler, const Execute& execute,
                         bool* has_draws) {
  const Stopwatch watch;
  const Call call = request.claim.call;
  const bool training = call != Call::kEvalStep;

  // The ranks record and agree. A mistake of the user's is an Error on all of them, and the job goes on.
  deal_out(scope, request, {});
  StepContext context(store_.tensors(), shapes_, training);
  RecordedStep recorded = record_step(store_, compiler, deriver_, context, scope, request);
  const StepTotals totals = total_over_replicas(store_, recorded, context.buffers.changed());
  const Ledger earlier = training ? accumulator_.open_parts() : Ledger();
  check_loss(totals, training, earlier);
  if (training) accumulator_.check_can_add(totals);
  if (has_draws != nullptr) *has_draws = totals.has_draws;

  // The first step that has any rows makes the plan.
  StepResultBuilder result(store_, totals);
  if (totals.microbatches > 0 && !has_plan_for(training)) {
    replan(call, recorded, totals, {});
    if (mesh_.layout().tensor_ranks() > 1) mesh_.job().abort_on_error([&] { compile_again(recorded, compiler); });
  }
  if (!has_plan_for(training)) return std::move(result).build();
  advise(store_, recorded, totals, request.accumulates, earlier);

  // The batch runs. From here on tensors move between ranks, so a failure ends the job.
  mesh_.job().abort_on_error([&] {
    const ReadyBatch batch = make_ready(std::move(recorded.microbatches), compiler, totals, context.buffers.states());
    const auto loss = std::make_shared<BatchLoss>(store_, batch, recorded.loss, totals);
    recorded = {};
    const double overhead_seconds = watch.seconds();
    result.set_overhead(overhead_seconds);
    begin_log(call, batch, overhead_seconds);
    const GeneratorGuard generator;
    BatchResults results = execute(batch, loss, totals);
    if (call != Call::kVerify) result.share_tensors(batch, results);
    share_loss(*loss, result);
    if (log_) log_->end_train_step();
  });
  if (call == Call::kVerify) return std::move(result).build();
  context.buffers.keep();
  for (const int buffer : totals.changed_buffers) store_.note_changed_buffer(buffer);
  return std::move(result).build();
}

StepResult Stepper::train(const detail::BindBatch& bind, const StepOptions& options) {
  const CallScope scope(*store_.tensors());
  const std::vector<bool> trainable = store_.tensors()->trainable();
  StepRequest request =
      begin_training(options.accumulate ? Call::kAccumulate : Call::kTrainStep, bind, options.loss, trainable);
  request.accumulates = options.accumulate || accumulating();
  const auto execute = [&](const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss, const StepTotals& totals) {
    updater_.stop_watching();
    updater_.add_sparse_rows(totals.sparse_rows);
    return accumulator_.add(batch, loss, totals, trainable, !options.accumulate,
                            std::bind_front(&Stepper::run_batch, this));
  };
  StepResult result = step(scope, request, compiler_, execute);
  ++progress_.train_steps;
  if (result.weight() > 0) report_.add_loss(closed_steps_ + (options.accumulate ? 1 : 0), result.loss());
  if (!options.accumulate && mesh_.model_copy().size() > 1) updater_.watch_gradients(/*samples=*/is_watched());
  return result;
}

StepResult Stepper::evaluate(const detail::BindBatch& bind) {
  const CallScope scope(*store_.tensors());
  const StepRequest request{begin_call(Call::kEvalStep), key_for(Call::kEvalStep, progress_.eval_steps), bind,
                            mesh_.config().microbatches()};
  if (store_.buffers_differ()) {
    agree(mesh_.job(), request.claim);
    mesh_.job().abort_on_error([&] { store_.align_buffers(); });
  }
  const auto execute = [&](const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss, const StepTotals&) {
    BatchResults results = run_batch(batch, nullptr);
    loss->settle(results);
    return results;
  };
  StepResult result = step(scope, request, compiler_, execute);
  ++progress_.eval_steps;
  return result;
}

Verification Stepper::verify(const detail::BindBatch& bind, const JoinedLoss& loss) {
  const CallScope scope(*store_.tensors());
  const ModelTensors& model = *store_.tensors();
  const std::vector<bool> trainable = model.trainable();
  StepRequest request = begin_training(Call::kVerify, bind, loss, trainable);
  request.claim.attempt([&] {
    if (accumulating())
      throw Error("verify cannot come between accumulated batches. Call it after the closing train_step.");
  });

  // The trials have buckets of their own, so the gradients and the loss scale stay as they are.
  std::optional<LossScale> loss_scale;
  Accumulator accumulator(store_, loss_scale, nullptr);
  std::vector<std::vector<at::Tensor>> gradients;
  const auto execute = [&](const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& its_loss,
                           const StepTotals& totals) {
    const std::vector<at::Tensor> kept = exchange_gradients(model, {});
    loss_scale = progress_.loss_scale;
    accumulator.forget_plan();
    BatchResults results = accumulator.add(batch, its_loss, totals, trainable, /*closing=*/true,
                                           std::bind_front(&Stepper::run_batch, this));
    gradients.push_back(exchange_gradients(model, kept));
    return results;
  };
  Verification verification;
  verification.loss = step(scope, request, compiler_, execute, &verification.has_draws).loss();
  Compiler without_rewrites = compiler_.without_rewrites();
  request.claim.replica = mesh_.replica();  // The first step may have chosen the layout.
  request.microbatches = 1;
  verification.reference_loss = step(scope, request, without_rewrites, execute).loss();
  if (gradients.size() == 2)
    mesh_.job().abort_on_error([&] { compare_gradients(store_, gradients[0], gradients[1], verification); });
  return verification;
}

NamedTensors Stepper::run(const std::function<NamedTensors()>& code) {
  const CallScope scope(*store_.tensors());
  StepContext context(store_.tensors(), shapes_, /*training=*/false);
  context.is_unbounded = true;
  store_.copies().drop_outdated(*store_.tensors());
  NamedTensors outputs =
      record_and_run(store_, context, scope, key_for(Call::kRun, progress_.runs).child(mesh_.visible_replica()), code);
  context.buffers.keep();
  ++progress_.runs;
  return outputs;
}

void Stepper::prepare(const detail::BindBatch& bind, const Optimizers& optimizers, const JoinedLoss& loss) {
  const CallScope scope(*store_.tensors());
  Claim claim = begin_call(Call::kPrepare);
  claim.arguments_are = "optimizers (make them from the module's parameters()) or parameters frozen";
  claim.attempt([&] {
    if (accumulating())
      throw Error("prepare cannot come between accumulated batches. Call it after the closing train_step.");
    claim.arguments = Digest(check_optimizers(store_, optimizers)).add_all(store_.tensors()->trainable()).value();
    updater_.check_state_follows(optimizers);
  });
  StepRequest request{
      claim, key_for(Call::kTrainStep, progress_.train_steps), bind, mesh_.config().microbatches(), false, loss};
  deal_out(scope, request, optimizers);
  StepContext context(store_.tensors(), shapes_, /*training=*/true);
  const RecordedStep recorded = record_step(store_, compiler_, deriver_, context, scope, request);
  const StepTotals totals = total_over_replicas(store_, recorded, {});
  if (totals.microbatches == 0)
    throw Error("prepare was given no rows on any replica. Pass the largest batch expected.");
  replan(Call::kPrepare, recorded, totals, optimizers);
}

bool Stepper::update(torch::optim::Optimizer& optimizer) {
  if (const auto* foreign = ForeignOptimizer::of(optimizer); foreign != nullptr && foreign->ignores_gradients()) {
    updater_.update(optimizer, /*skip=*/false);
    return true;
  }
  if (log_) log_->begin_update();
  updater_.update(optimizer, /*skip=*/accumulator_.overflowed());
  if (log_) report_.publish(store_.plan().value(), std::exchange(log_, std::nullopt)->gather(mesh_));
  return !accumulator_.overflowed();
}

void Stepper::adopt(proto::Plan plan, const Optimizers& optimizers) {
  updater_.stop_watching();
  accumulator_.forget_plan();
  runner_.forget_plan();
  compiler_.forget_placement();
  log_.reset();
  store_.adopt(std::move(plan), optimizers);
  compiler_.adopt({mesh_.tensor_rank(), mesh_.layout().tensor_ranks()}, store_.parts().splits());
  for (torch::optim::Optimizer& optimizer : optimizers) updater_.note_state(optimizer);
}

void Stepper::deal_out(const CallScope& scope, StepRequest& request, const Optimizers& optimizers) {
  if (mesh_.awaits_layout()) {
    choose_layout(store_, compiler_, scope, request, given_, optimizers);
    request.claim.replica = mesh_.replica();
    request.microbatches = mesh_.config().microbatches();
  }
  if (mesh_.hides_replicas()) request.part = {mesh_.replica(), mesh_.layout().replicas()};
}

Claim Stepper::begin_call(Call call) {
  Claim claim = mesh_.claim(call);
  store_.take_up_resizing(claim, /*has_trained=*/accumulator_.has_buckets() || updater_.has_state());
  store_.copies().drop_outdated(*store_.tensors());
  return claim;
}

StepRequest Stepper::begin_training(Call call, const detail::BindBatch& bind, const JoinedLoss& loss,
                                    const std::vector<bool>& trainable) {
  Claim claim = begin_call(call);
  claim.arguments = Digest().add_all(trainable).value();
  claim.arguments_are = "parameters frozen";
  return {std::move(claim),
          key_for(Call::kTrainStep, progress_.train_steps),
          bind,
          mesh_.config().microbatches(),
          false,
          loss};
}

void Stepper::replan(Call call, const RecordedStep& step, const StepTotals& totals, const Optimizers& optimizers) {
  const PlanRequest request = plan_request(*store_.tensors(), step, totals, optimizers, compiler_);
  proto::Plan plan = agree_on_plan(store_, request, call, totals.largest);
  mesh_.job().abort_on_error([&] { adopt(std::move(plan), optimizers); });
}

ReadyBatch Stepper::make_ready(std::vector<Microbatch> microbatches, Compiler& compiler, const StepTotals& totals,
                               const std::set<int>& states) {
  ReadyBatch batch{std::move(microbatches)};
  compiler.place(batch.microbatches, store_.placement());
  std::ranges::for_each(batch.microbatches, fill_kept_for_hooks);
  if (totals.synchronizes_norms)
    batch.microbatches.front().sum_over_replicas = [this](const at::Tensor& sums) {
      mesh_.replicas().all_reduce(sums)();
    };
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

void Stepper::share_loss(const BatchLoss& loss, StepResultBuilder& result) {
  updater_.warn_of(result.share_loss(loss, {updater_.take_misuse(), stop_signal_ && stop_signal_->came()}).misuse);
}

RandomKey Stepper::key_for(Call call, uint64_t count) const {
  static_assert(Call::kTrainStep == Call{3} && Call::kEvalStep == Call{5} && Call::kRun == Call{6});
  return mesh_.seed().child(static_cast<uint64_t>(call)).child(count);
}

}  // namespace pipewright

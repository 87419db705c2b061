// The stepper takes a batch to its result: it records, agrees, plans if need be, runs, and shares what came out. Each
// of those is the job of another file, and this one holds their order.
#pragma once

#include <bit>
#include <functional>
#include <optional>

#include "engine/parameters/updater.h"
#include "engine/runtime/compiler.h"
#include "engine/step/accumulator.h"
#include "engine/step/recorded_step.h"
#include "engine/step/result_builder.h"
#include "engine/step/run_report.h"
#include "engine/step/step_log.h"
#include "launcher/stop_signal.h"
#include "pipewright/step.h"
#include "pipewright/verification.h"
#include "tracer/shape_inference.h"

namespace pipewright {

// Progress holds how far a run has come, apart from its tensors.
struct Progress {
  // The calls are counted apart, so that evaluating does not change the draws of training.
  uint64_t train_steps = 0;
  uint64_t eval_steps = 0;
  uint64_t runs = 0;
  std::optional<LossScale> loss_scale;  // It is present under fp16.
};

class Stepper {
 public:
  // `given` is the config as the program gave it, which layout=auto completes.
  Stepper(ParameterStore& store, proto::Config given);

  StepResult train(const detail::BindBatch& bind, const StepOptions& options);
  StepResult evaluate(const detail::BindBatch& bind);
  NamedTensors run(const std::function<NamedTensors()>& code);
  void prepare(const detail::BindBatch& bind, const Optimizers& optimizers, const JoinedLoss& loss);
  Verification verify(const detail::BindBatch& bind, const JoinedLoss& loss);

  // Call these two only after all ranks have agreed on the call and its arguments.
  bool update(torch::optim::Optimizer& optimizer);
  void adopt(proto::Plan plan, const Optimizers& optimizers);

  const proto::Config& given_config() const { return given_; }
  Updater& updater() { return updater_; }
  Progress& progress() { return progress_; }
  const Progress& progress() const { return progress_; }
  bool accumulating() const { return accumulator_.is_open(); }

 private:
  // This runs a batch and settles its loss.
  using Execute = std::function<BatchResults(const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss,
                                             const StepTotals& totals)>;

  // A step for `verify` changes no buffer and returns no outputs, and says whether it has random draws.
  StepResult step(const CallScope& scope, StepRequest request, Compiler& compiler, const Execute& execute,
                  bool* has_draws = nullptr);
  // Under layout=auto, this chooses the layout if that is still open, and gives the request this replica's part.
  void deal_out(const CallScope& scope, StepRequest& request, const Optimizers& optimizers);
  Claim begin_call(Call call);
  // Starts a request for a call that has a backward. The ranks must agree on which parameters are `trainable`.
  StepRequest begin_training(Call call, const detail::BindBatch& bind, const JoinedLoss& loss,
                             const std::vector<bool>& trainable);
  bool has_plan_for(bool training) const { return training ? store_.plan_is_final() : store_.plan().has_value(); }
  void replan(Call call, const RecordedStep& step, const StepTotals& totals, const Optimizers& optimizers);
  ReadyBatch make_ready(std::vector<Microbatch> microbatches, Compiler& compiler, const StepTotals& totals,
                        const std::set<int>& states);
  void begin_log(Call call, const ReadyBatch& batch, double overhead_seconds);
  BatchResults run_batch(const ReadyBatch& batch, const Backward* backward);
  void share_loss(const BatchLoss& loss, StepResultBuilder& result);
  // Ever fewer steps are timed and sampled, so that it costs next to nothing and still follows a long run.
  bool is_watched() const { return std::has_single_bit(closed_steps_); }
  RandomKey key_for(Call call, uint64_t count) const;

  ParameterStore& store_;
  Mesh& mesh_;
  proto::Config given_;
  Progress progress_;
  uint64_t closed_steps_ = 0;
  ShapeInference shapes_;
  LossDeriver deriver_;
  Compiler compiler_{mesh_};
  BatchRunner runner_{store_};
  Updater updater_{store_};
  Accumulator accumulator_{store_, progress_.loss_scale, &updater_.norm()};
  std::optional<StepLog> log_;
  RunReport report_{mesh_};
  std::optional<StopSignal> stop_signal_;
};

}  // namespace pipewright

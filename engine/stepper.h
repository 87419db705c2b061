// One step, from a batch to its result: record, agree, plan if need be, run, reduce, share.
#pragma once

#include <bit>
#include <functional>
#include <optional>

#include "engine/gradient_sum.h"
#include "engine/launch/stop_signal.h"
#include "engine/model_core.h"
#include "engine/planning.h"
#include "engine/recorded_step.h"
#include "engine/reporter.h"
#include "engine/update/gradient_buckets.h"
#include "engine/update/gradient_sample.h"
#include "engine/update/loss_scale.h"
#include "pipewright/step.h"
#include "tracer/shape_inference.h"

namespace pipewright {

// What a run has come to, beside its tensors.
struct Progress {
  // Counted apart, so that evaluating does not change the draws of training.
  uint64_t train_steps = 0;
  uint64_t eval_steps = 0;
  uint64_t runs = 0;
  std::optional<LossScale> loss_scale;  // under fp16
};

class Stepper {
 public:
  using Binder = std::function<detail::BoundBatch(int microbatches)>;

  explicit Stepper(ModelCore& core);

  StepResult train(const Binder& bind, StepOptions options);
  StepResult evaluate(const Binder& bind);
  NamedTensors run(const std::function<NamedTensors()>& code);
  void prepare(const Binder& bind, const Optimizers& optimizers);
  // The ranks have agreed on these three.
  double clip(double max_norm);
  bool update(torch::optim::Optimizer& optimizer);
  void adopt(proto::Plan plan, const Optimizers& optimizers);
  // Drops the optimizer's state for parameters that live elsewhere, and counts the rest.
  void note_state(torch::optim::Optimizer& optimizer);

  Progress& progress() { return progress_; }
  const Progress& progress() const { return progress_; }

  // Whether a train_step with `accumulate` still waits for its closing call.
  bool accumulating() const { return sum_.has_value(); }

 private:
  using Execute = std::function<StepProducts(const Pass& pass, const StepTotals& totals)>;

  StepResult step(const CallScope& scope, const Claim& claim, RandomKey random, const Binder& bind,
                  const Execute& execute);
  void replan(const PlanRequest& request);
  void check_state_follows(const Optimizers& optimizers) const;
  int64_t resident_bytes(const Pass& pass) const;
  void check(const StepTotals& totals, bool training) const;
  StepProducts train_pass(const Pass& pass, const StepTotals& totals, std::vector<bool> trainable, bool closing);
  StepProducts run_pass(const Pass& pass, const Backward* backward);
  void share(const Pass& pass, StepProducts products, const StepTotals& totals, StepResult& result);
  void advise(const RecordedStep& step, const StepTotals& totals);
  // Ever fewer steps are timed and sampled, so that it costs next to nothing and still follows a long run.
  bool is_watched() const { return std::has_single_bit(closed_steps_); }
  // Whether gradients or optimizer state have the parameters' shapes.
  bool has_trained() const { return buckets_ || !state_bytes_.empty(); }
  RandomKey key_for(Call call, uint64_t count) const;

  ModelCore& core_;
  ShapeInference shapes_;
  std::optional<GradientBuckets> buckets_;
  std::optional<GradientSum> sum_;
  // By links, microbatches, and whether there is a backward.
  std::map<std::tuple<std::vector<Link>, int, bool>, std::vector<Action>> schedules_;
  // By parameter: the bytes of state that the optimizer which last stepped it has on this rank.
  std::map<int, int64_t> state_bytes_;
  std::optional<StepLog> log_;
  std::optional<StopSignal> stop_signal_;
  Progress progress_;
  std::optional<GradientSample> sample_;
  at::Tensor shrunk_;        // what an update found of the sample; read at the end of the next step
  bool overflowed_ = false;  // in the latest sum of gradients
  uint64_t closed_steps_ = 0;
};

}  // namespace pipewright

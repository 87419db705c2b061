// One step, from a batch to its result: record, agree, plan if need be, run, reduce, share.
#pragma once

#include <functional>
#include <optional>

#include "engine/gradient_sum.h"
#include "engine/model_core.h"
#include "engine/recorded_step.h"
#include "engine/update/gradient_buckets.h"
#include "pipewright/step.h"
#include "tracer/shape_inference.h"

namespace pipewright {

class Stepper {
 public:
  using Binder = std::function<detail::BoundBatch(int microbatches)>;

  explicit Stepper(ModelCore& core) : core_(core) {}

  StepResult train(const Binder& bind, StepOptions options);
  StepResult evaluate(const Binder& bind);
  NamedTensors run(const std::function<NamedTensors()>& code);

  // Whether a train_step with `accumulate` still waits for its closing call.
  bool accumulating() const { return sum_.has_value(); }
  // Whether the plan was made for training. One made for evaluation gives way to it.
  bool plan_is_final() const { return plan_is_final_; }

 private:
  using Execute = std::function<StepProducts(const Pass& pass, const StepTotals& totals)>;

  StepResult step(const CallScope& scope, const Claim& claim, RandomKey random, const Binder& bind,
                  const Execute& execute);
  void check(const StepTotals& totals, bool training) const;
  StepProducts train_pass(const Pass& pass, const StepTotals& totals, std::vector<bool> trainable, bool closing);
  StepProducts run_pass(const Pass& pass, const Backward* backward);
  void share(const Pass& pass, StepProducts products, const StepTotals& totals, StepResult& result);
  void advise(const RecordedStep& step, const StepTotals& totals);
  RandomKey key_for(Call call, uint64_t count) const;

  ModelCore& core_;
  ShapeInference shapes_;
  std::optional<GradientBuckets> buckets_;
  std::optional<GradientSum> sum_;
  bool plan_is_final_ = false;
  // Counted apart, so that evaluating does not change the draws of training.
  uint64_t train_steps_ = 0;
  uint64_t eval_steps_ = 0;
  uint64_t runs_ = 0;
};

}  // namespace pipewright

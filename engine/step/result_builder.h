// Makes a step's StepResult out of what each rank has computed.
#pragma once

#include "engine/step/batch_runner.h"
#include "engine/step/step_totals.h"
#include "pipewright/step.h"

namespace pipewright {

class StepResultBuilder {
 public:
  StepResultBuilder(const ParameterStore& store, const StepTotals& totals) : store_(store), totals_(totals) {
    result_.done_ = !totals.any_batch;
  }

  void set_overhead(double seconds) { result_.overhead_seconds_ = seconds; }
  // This is collective. The outputs and the buffers go to every rank of the pipeline.
  void share_tensors(const ReadyBatch& batch, BatchResults& results);

  // Each of these is true on all ranks if it is on any.
  struct Flags {
    bool clipped_by_user;
    bool stop_requested;
  };
  // This is collective. The loss and the flags go to every rank of the job, in one all-reduce.
  Flags share_loss(const BatchResults& results, Flags own);

  StepResult build() && { return std::move(result_); }

 private:
  const ParameterStore& store_;
  const StepTotals& totals_;
  StepResult result_;
};

}  // namespace pipewright

// The builder makes a step's StepResult out of what each rank has computed.
#pragma once

#include "engine/parameters/updater.h"
#include "engine/step/batch_loss.h"
#include "pipewright/step.h"

namespace pipewright {

class StepResultBuilder {
 public:
  StepResultBuilder(const ParameterStore& store, const StepTotals& totals) : store_(store), totals_(totals) {
    result_.done_ = !totals.any_batch;
  }

  void set_overhead(double seconds) { result_.overhead_seconds_ = seconds; }
  // Sends the outputs and the buffers to every rank of the pipeline. The call is collective.
  void share_tensors(const ReadyBatch& batch, BatchResults& results);

  // Each of these is true on all ranks if it is on any.
  struct Flags {
    Updater::Misuse misuse;
    bool stop_requested;
  };
  // Gives every rank of the job the loss and the flags, in one all-reduce. The call is collective.
  Flags share_loss(const BatchLoss& loss, Flags own);

  StepResult build() && { return std::move(result_); }

 private:
  const ParameterStore& store_;
  const StepTotals& totals_;
  StepResult result_;
};

}  // namespace pipewright

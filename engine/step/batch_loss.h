// A BatchLoss is the loss of one call's batch as this replica has it: its own terms, and what it knows of the other
// replicas' parts. It gives the gradients that the backwards start from, and this rank's share of the loss.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/loss/tail_run.h"
#include "engine/step/batch_runner.h"
#include "engine/step/step_totals.h"

namespace pipewright {

class BatchLoss {
 public:
  BatchLoss(const ParameterStore& store, const ReadyBatch& batch, const DerivedLoss& derived, const StepTotals& totals);
  BatchLoss(const BatchLoss&) = delete;
  BatchLoss& operator=(const BatchLoss&) = delete;

  // Adds the parts of all replicas.
  void add_parts_to(Ledger& ledger) const;
  // Returns whether some replica's gradients are known only after `settle`.
  bool needs_forwards() const { return needs_forwards_; }
  // Returns whether any of this replica's terms has a gradient.
  bool trains() const { return trains_; }
  // Returns a number if more parts would change all this replica's gradients by one factor. That factor is the same for
  // losses that have the same number.
  std::optional<uint64_t> scaling() const { return scaling_; }

  // Takes the terms that the forwards have left in `results`. The call is collective, and must be made once.
  void settle(BatchResults& results);
  // Tells the other replicas this part's totals, which may depend on the known totals of all parts in the ledger. The
  // call is collective.
  void exchange_totals(const Ledger& ledger);

  // Returns the gradients of the terms for the loss over the ledger, times `scale`.
  Seeds seeds(const Ledger& ledger, double scale) const;
  // After `settle`, these add up over all ranks to the loss of this call.
  double share_of_loss() const { return share_of_loss_; }

 private:
  // This is one of a microbatch's terms. Its value is kept only for a tail.
  struct Entry {
    int microbatch;
    LossTerm term;
    double weight;
    TensorType type;
    int owner;
    at::Tensor value;
  };

  const Part& own() const { return parts_[store_.mesh().replica()]; }
  // Without a tail, this is the gradient of a term.
  double factor_of(const Entry& entry, const Ledger& ledger) const;
  std::vector<Term> terms(bool tracked) const;
  TailRun run_tail(std::span<const Term> terms, const Ledger& ledger) const;

  const ParameterStore& store_;
  std::shared_ptr<const Tail> tail_;
  std::vector<Part> parts_;  // The vector is indexed by replica.
  std::vector<Entry> entries_;
  size_t microbatches_;
  bool any_tail_;
  bool needs_forwards_;
  bool trains_ = false;
  std::optional<uint64_t> scaling_;
  double share_of_loss_ = 0;
};

}  // namespace pipewright

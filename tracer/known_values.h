// This is the half of a recording that depends on no parameter. It runs the operators on known tensors, follows the
// batch's rows through them, and makes a value of the graph out of each one that meets an activation.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "pipewright/slice.h"
#include "tracer/editions.h"
#include "tracer/provenance.h"
#include "tracer/recording.h"
#include "tracer/step_context.h"

namespace pipewright {

class Script;

class KnownValues {
 public:
  // All that happens is added to `script`, unless that is null. If the recording has a graph already, its known values
  // are filled in their order, and none is added.
  KnownValues(Recording& recording, StepContext& step, const detail::Cuts& cuts, Script* script);

  // Replaces the arguments in `stack` by the results. LibTorch's own autocast must be off.
  void run(const OperatorInfo& op, std::optional<int> draw, std::optional<Autocast> autocast, torch::jit::Stack& stack);
  // Follows the rows through an operator that has run elsewhere.
  void follow(const OperatorInfo& op, std::span<const c10::IValue> arguments, const Tensors& results);

  // Returns the value for the tensor's present contents. Equal tensors that come about alike share one.
  ValueId value_of(const at::Tensor& tensor);

  // Returns zeros of the tensor's shape and dtype, which take no memory.
  at::Tensor zeros_like(const at::Tensor& tensor);

  ProvenanceTracker& provenance() { return provenance_; }
  Editions& editions() { return editions_; }

 private:
  ValueId find_or_add(const at::Tensor& tensor);
  Snapshots::Snapshot snapshot_of(const at::Tensor& tensor);
  void note_writes(const OperatorInfo& op, std::span<const c10::IValue> arguments,
                   const std::optional<ProvenanceTracker::Call>& call);

  Recording& recording_;
  StepContext& step_;
  Script* script_;
  ProvenanceTracker provenance_;
  Editions editions_;
  std::vector<ValueId> values_;  // The vector is indexed like Recording::known, and may be ahead of it.
  absl::flat_hash_map<uint64_t, ValueId> by_digest_;
  // The key covers an edition and a view of it.
  absl::flat_hash_map<uint64_t, Snapshots::Snapshot> taken_;
  Tensors held_;  // These are on a GPU, and their addresses must not be used again.
};

}  // namespace pipewright

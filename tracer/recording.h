#pragma once

#include <absl/container/flat_hash_map.h>

#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "ir/builder.h"
#include "ir/rows.h"
#include "tensors/random.h"

namespace pipewright {

// A Provenance says how a known tensor follows from the batch.
struct Provenance {
  Spread spread;
  bool is_drawn = false;  // The tensor depends on a random draw.
  // If the tensor is a reduction over rows, or is derived from one, this numbers it from 1.
  int total = 0;
  double terms = 0;  // A mean is over this many terms.
  // This operator reduced or mixed the rows. A tensor that is mixed without one is only in doubt, and its contents in
  // another recording settle that.
  const OperatorInfo* cause = nullptr;
  ValueIds read_from;  // The program has read these activations to make the tensor.
};

// This says how a step function changes a buffer with known values. A later kind covers the earlier ones.
enum class BufferWrite : uint8_t {
  kPerCall,  // The change does not depend on the batch.
  kAdds,     // It adds a count or a sum of the rows.
  kOther,
};

// A LossTerm says how one of Graph::loss_terms counts. A pool puts together its terms of all microbatches, and the
// step's loss is a function of the pools; see engine/loss/tail.h.
struct LossTerm {
  double coefficient;
  int pool;
  bool differentiable;
};

// The program has asked for `call` to see the gradients of these values.
struct RequestedHook {
  ValueIds values;
  int group;  // See RecordedFunction::Hook.
  GradientHook call;
};

// A KeptTensor is a placeholder that outlived its recording, and is owed its contents for as long as it lives.
struct KeptTensor {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  ValueId value;
  std::optional<TensorType> view;  // If this is set, the tensor is this view of the value's memory.
};

// A Recording holds one call of a step function: a graph, and the numbers that go with it.
struct Recording {
  int64_t rows = 1;
  RandomKey random;
  Graph graph;
  // These two are indexed alike.
  std::vector<at::Tensor> known;
  std::vector<Provenance> provenance;
  Digest known_digest;
  Digest provenance_digest;
  // These nodes made the known values that are derived from a reduction over rows. They are not in the graph.
  std::vector<Node> derivations;
  // These are the sums over rows that were single known numbers, which the program may have gone on to use as such.
  std::vector<double> known_sums;
  // The program has read these numbers, which are not whole, so a number that equals one comes from it. Each has the
  // activation that it was read from, or kNoValue if it was a known value that depends on several rows.
  std::map<double, ValueId> read_numbers;

  ValueId loss = kNoValue;
  std::optional<double> weight;  // This is StepOutput::weight.
  // For the result of each loss that counts labels, this has their count, with their class weights.
  absl::flat_hash_map<ValueId, double> label_counts;
  // These two are empty until the loss has been derived.
  std::vector<LossTerm> terms;
  std::vector<double> pool_weights;
  std::set<std::string> gpu_outputs;  // The program saw these outputs on the GPU.
  bool lacks_term = false;            // A term has been left out because it is a mean over nothing.
  std::vector<RequestedHook> hooks;
  std::vector<KeptTensor> kept;

  std::map<int, BufferWrite> known_writes;
  std::map<uint64_t, int> regions;  // This maps each current_region() to its number in the graph.
  int latest_parameter = -1;
  // The engine should report each of these once. They are anchors (see Value).
  std::optional<int> first_read;
  std::optional<int> first_batch_norm;
  std::optional<int> first_synchronized_norm;

  GraphBuilder builder() { return GraphBuilder(graph); }
  void note_read(const at::Tensor& contents, ValueId value) {
    if (contents.numel() != 1 || !contents.is_floating_point() || !contents.is_cpu()) return;
    const auto number = contents.item<double>();
    if (std::isfinite(number) && number != std::round(number)) read_numbers[number] = value;
  }
  // Returns null unless the value is known.
  const Provenance* provenance_of(ValueId value) const {
    return graph.values[value].source == Value::Source::kKnown ? &provenance[graph.values[value].index] : nullptr;
  }
  // Returns an undefined tensor unless the value is known.
  at::Tensor contents_of(ValueId value) const {
    return provenance_of(value) != nullptr ? known[graph.values[value].index] : at::Tensor();
  }
};

}  // namespace pipewright

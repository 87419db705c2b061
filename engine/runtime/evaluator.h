// The evaluator runs graphs while they are still being recorded, for a program that reads an activation.
//
// There is no schedule here: all ranks of the pipeline walk the nodes in the same order, each runs its own, and a value
// is sent when another rank needs it. No gradients are tracked and no buffer changes. Values stay for as long as the
// program can reach them, so no node runs twice, and generation with a cache costs what it does in one process.
// A parameter that is cut is joined for each use, and all tensor-parallel ranks run the same whole nodes.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <span>
#include <vector>

#include "engine/parameters/pipeline_rank.h"
#include "engine/runtime/interpreter.h"
#include "tracer/recording.h"

namespace pipewright {

class Evaluator {
 public:
  explicit Evaluator(const PipelineRank& rank) : rank_(rank) {}

  // Turns to the next microbatch of the step. The recording must stay where it is.
  void begin(const Recording& recording);
  // Runs what has been recorded since the last call, and returns the contents of `wanted` on every rank. Later nodes
  // and calls may use only `wanted` and `live`. The call is collective.
  std::vector<at::Tensor> read(std::span<const ValueId> wanted, std::span<const ValueId> live);

 private:
  // A frame is one microbatch.
  struct Frame final : Interpreter::Environment {
    Frame(const Recording& recording, const PipelineRank& rank)
        : graph(recording.graph),
          rank(rank),
          interpreter(graph, recording.known, recording.random, rank.model, rank.device, *this) {}

    // Only a buffer that no earlier microbatch has written to is loaded. Parameters are bound by `bring`.
    at::Tensor load(ValueId value) override;

    const Graph& graph;
    const PipelineRank& rank;
    Interpreter interpreter;
    size_t next_node = 0;
    std::vector<int> stage_of;
    // Every rank knows which partitions have each value. Known values and unwritten buffers are on all, and not listed.
    absl::flat_hash_map<ValueId, std::vector<int>> holders;
  };

  void advance(size_t index, std::span<const ValueId> keep);
  void inherit_state(size_t index, ValueId value);
  void run(Frame& frame, const Instruction& instruction);
  // Binds a parameter, whole, on the partitions that hold it.
  void load(Frame& frame, ValueId value) const;
  // Sends the value to that partition, unless it is there.
  void bring(Frame& frame, ValueId value, int partition);

  const PipelineRank& rank_;
  // Earlier microbatches stay if they write to a buffer, which a later one may need.
  std::deque<Frame> frames_;
};

}  // namespace pipewright

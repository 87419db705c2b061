#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/runtime/executable.h"
#include "ir/live_rows.h"
#include "tracer/recording.h"

namespace pipewright {

// A microbatch is a recording on its way to being run. Those of the same structure share their graph and executable.
struct Microbatch {
  std::shared_ptr<const Graph> graph;  // It has been through the passes.
  int64_t rows;
  std::vector<at::Tensor> known;
  RandomKey random;
  std::vector<LossTerm> terms;
  std::vector<double> pool_weights;
  bool lacks_term;
  std::set<std::string> gpu_outputs;  // See Recording.
  std::vector<KeptTensor> kept;
  std::vector<GradientHook> hooks;
  // If this is set, it gets each output as soon as this rank has computed it.
  std::function<void(const std::string& name, const at::Tensor& contents)> on_output;
  LiveRows live_rows;
  std::shared_ptr<const Executable> executable;  // It is null until Compiler::place.
  SumOverReplicas sum_over_replicas;             // See Kernel::Call.
};

// Returns the bytes that a microbatch's operators produce.
int64_t size_of(const Microbatch& microbatch);

// Returns the bytes of the known tensors. Microbatches share those that are equal, such as a causal mask.
int64_t known_bytes(std::span<const Microbatch> microbatches);

// BatchResults holds what running a step's microbatches leaves on one rank.
struct BatchResults {
  // For each microbatch, this holds the loss terms. Those that were computed on other ranks are undefined.
  std::vector<std::vector<at::Tensor>> terms;
  // For each microbatch, this holds the outputs that were computed on this rank.
  std::vector<std::map<std::string, at::Tensor>> outputs;
  // The key is the buffer. Each entry starts as the buffer before the step. After the step, it is up to date on the
  // rank that owns the buffer.
  std::map<int, at::Tensor> states;
  at::Tensor squares;  // This is what GradientBuckets::close gave, if it was called.

  // Brings all of these to the CPU. This is the one point of a step at which the host waits for the device.
  void download();
};

}  // namespace pipewright

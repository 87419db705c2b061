// The interpreter is the one place where the nodes of a graph are run. A stage of a training or evaluation step, a
// program that reads an activation, and a trial of one node differ only in their Environment and in which instructions
// they hand over.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "ir/live_rows.h"
#include "tensors/model_tensors.h"

namespace pipewright {

struct Instruction {
  const Node* node;
  // These inputs of a kernel are parameters whose gradients go straight to the Environment, and not through autograd.
  InputSet direct;
  // Nothing needs these values once the instruction has its inputs, or has made them.
  ValueIds last_uses;
  int region = kNoRegion;  // This is a place in StageCode::regions.
};

// Returns the inputs that the node reads. Without gradients, a torch::autograd::Function only hands on the results of
// its forward, and what its backward would read is left out.
std::span<const ValueId> inputs_read(const Node& node, bool with_gradients);

class Interpreter {
 public:
  class Environment {
   public:
    // Gives the contents of a parameter or a buffer that has not been bound.
    virtual at::Tensor load(ValueId value) = 0;
    // Gives a direct input, without history. The backward then calls `take_gradient` for it at most once.
    virtual at::Tensor load_direct(ValueId value) { return load(value); }
    virtual void take_gradient(ValueId /*value*/, Gradient&& /*gradient*/) {}
    virtual SumOverReplicas sum_over_replicas() const { return nullptr; }
    virtual const LiveRows* live_rows() const { return nullptr; }
    virtual TensorPeers* peers() { return nullptr; }
    virtual std::span<const GradientHook> hooks() const { return {}; }

   protected:
    ~Environment() = default;
  };

  // All that is passed by reference must outlive the backward. The graph and its known tensors may still grow.
  Interpreter(const Graph& graph, const std::vector<at::Tensor>& known, RandomKey random, const ModelTensors& model,
              at::Device device, Environment& environment)
      : graph_(graph), known_(known), random_(random), model_(model), device_(device), environment_(environment) {}

  void bind(ValueId value, at::Tensor tensor) { values_[value] = std::move(tensor); }
  at::Tensor fetch(ValueId value);
  void release(ValueId value) { values_.erase(value); }
  void release_all_but(absl::FunctionRef<bool(ValueId)> is_kept);
  void release_all() { values_.clear(); }

  // This describes an instruction that has just run.
  struct Ran {
    const Instruction& instruction;
    std::span<const c10::StorageImpl* const> read;  // These are the memories of its inputs.
    const Tensors& outputs;
    uint64_t first_autograd_node;
  };
  using OnRan = std::function<void(const Ran&)>;

  // Runs the node and binds its outputs. Gradients are tracked if grad mode is on. A failure becomes an Error that
  // names the operator and its module.
  void run(const Instruction& instruction, const OnRan& on_ran = nullptr);

 private:
  Tensors call(const Node& node, Tensors inputs, InputSet direct);
  void add_live_rows(const Node& node, const LiveRows& live, Kernel::Call& call);

  const Graph& graph_;
  const std::vector<at::Tensor>& known_;
  RandomKey random_;
  const ModelTensors& model_;
  at::Device device_;
  Environment& environment_;
  absl::flat_hash_map<ValueId, at::Tensor> values_;
  absl::flat_hash_map<const c10::TensorImpl*, at::Tensor> uploaded_rows_;
};

}  // namespace pipewright

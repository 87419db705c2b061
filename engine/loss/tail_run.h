// A TailRun runs a tail once, on one part's terms.
#pragma once

#include <span>
#include <vector>

#include "engine/loss/tail.h"
#include "engine/runtime/interpreter.h"

namespace pipewright {

// A Term is one of a microbatch's loss terms. In a linear tail, any value gives the right gradients.
struct Term {
  int pool;
  double weight;
  at::Tensor value;
};

class TailRun final : Interpreter::Environment {
 public:
  // `own` is the tail's part in the ledger. Inner nodes run on `device`. Gradients are tracked if grad mode is on.
  TailRun(const Tail& tail, std::span<const Term> terms, const Part& own, const Ledger& ledger,
          const ModelTensors& model, at::Device device);

  // Returns this part's share of each total.
  const std::vector<Portion>& shares() const { return shares_; }
  // Returns the loss of all parts that have this form. The ledger must have the others' shares, unless the tail is
  // linear and only gradients are wanted. Call it at most once.
  at::Tensor finish();

 private:
  at::Tensor load(ValueId value) override;

  at::TensorOptions options_of(ValueId value) const { return at::dtype(graph_.type(value).dtype).device(device_); }
  void run(const Node& recorded);
  void divide(Node& node);
  // Adds to the loss a term whose value is zero and whose gradients are the injected ones.
  at::Tensor with_injections(at::Tensor loss);
  at::Tensor call_function();

  const Tail& tail_;
  const Graph& graph_;
  const Part& own_;
  const ModelTensors& model_;
  Ledger parts_;  // These have the tail's form.
  at::Device device_;
  Interpreter interpreter_;
  std::vector<Portion> shares_;
};

// Returns the gradient of each term. It is undefined if the term needs none, or if none reaches it.
std::vector<at::Tensor> term_gradients(const at::Tensor& loss, std::span<const Term> terms);

}  // namespace pipewright

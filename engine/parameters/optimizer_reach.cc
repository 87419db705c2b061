#include "engine/parameters/optimizer_reach.h"

#include <absl/container/flat_hash_map.h>
#include <c10/util/Type.h>

#include <typeinfo>

#include "engine/parameters/foreign_optimizer.h"
#include "engine/parameters/optimizer_step.h"
#include "ir/graph.h"
#include "tensors/model_tensors.h"
#include "tracer/interception.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

class Watcher final : public Interceptor {
 public:
  explicit Watcher(const torch::optim::Optimizer& optimizer) {
    for (int index = 0; const at::Tensor& parameter : parameters_of(optimizer)) {
      if (!parameter.grad().defined()) continue;
      // Gradients share the memory of their bucket, so tensors are told apart by identity.
      for (const at::Tensor& tensor : {parameter, parameter.grad()}) set_source(tensor, index);
      ++index;
    }
  }

  void intercept(const OperatorInfo& op, torch::jit::Stack& stack) override {
    const c10::FunctionSchema& schema = op.handle.schema();
    std::optional<int> source;
    bool has_several = false;
    for (const at::Tensor& tensor : flatten_tensors(op.arguments_in(stack))) {
      if (lacks_contents(tensor)) refuse_stray(tensor, op.name + " was given");
      const auto found = sources_.find(tensor.unsafeGetTensorImpl());
      if (found == sources_.end()) continue;
      has_several |= source.value_or(found->second.parameter) != found->second.parameter;
      source = found->second.parameter;
    }
    op.handle.callBoxed(stack);
    const Tensors results = flatten_tensors(op.results_in(stack));
    if (op.builtin.starts_with("_foreach") || op.builtin.starts_with("_fused")) {
      // These take a list of parameters, and give a result for each.
      for (const at::Tensor& result : results) set_source(result, --unnamed_);
      return;
    }
    reaches_across_ |= has_several || (source && results.empty() && !schema.returns().empty());
    for (size_t i = 0; source && i < results.size(); ++i) set_source(results[i], *source);
  }

  bool reaches_across() const { return reaches_across_; }

 private:
  struct Source {
    // This keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    int parameter;
  };

  void set_source(const at::Tensor& tensor, int parameter) {
    if (!tensor.defined()) return;
    sources_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                              Source{decltype(Source::tensor)(tensor.getIntrusivePtr()), parameter});
  }

  absl::flat_hash_map<const c10::TensorImpl*, Source> sources_;
  int unnamed_ = 0;
  bool reaches_across_ = false;
};

}  // namespace

bool step_and_see_reach(torch::optim::Optimizer& optimizer) {
  const ForeignOptimizer* foreign = ForeignOptimizer::of(optimizer);
  if (foreign != nullptr || c10::demangle(typeid(optimizer).name()).starts_with("torch::optim::")) {
    const bool reaches_across = foreign != nullptr && foreign->reaches_across_parameters();
    step_optimizer(optimizer);
    return reaches_across;
  }
  Watcher watcher(optimizer);
  const Interception interception(watcher);
  optimizer.step();
  return watcher.reaches_across();
}

}  // namespace pipewright

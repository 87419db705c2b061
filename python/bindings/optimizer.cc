#include "python/bindings/optimizer.h"

namespace pipewright::python {
namespace {

// A Tree is a StateTree as Python sees it.
using Tree = std::pair<std::map<std::string, at::Tensor>, std::string>;
// The key is the place of a parameter among those of all groups.
using TreesByPlace = std::map<int, Tree>;

Tree to_python(const StateTree& tree) { return {tree.tensors, tree.json}; }
StateTree from_python(const Tree& tree) { return {tree.first, tree.second}; }

class PythonOptimizer final : public ForeignOptimizer {
 public:
  explicit PythonOptimizer(const py::object& adapter)
      : ForeignOptimizer(std::vector<torch::optim::OptimizerParamGroup>(), std::make_unique<ForeignOptions>(0, 0)),
        adapter_(adapter),
        kind_(adapter.attr("kind").cast<std::string>()) {
    for (const py::handle group : adapter.attr("groups")()) {
      auto [parameters, rate, state_tensors] = group.cast<std::tuple<std::vector<at::Tensor>, double, int>>();
      param_groups_.emplace_back(std::move(parameters), std::make_unique<ForeignOptions>(rate, state_tensors));
    }
  }

  at::Tensor step(LossClosure /*closure*/) override {
    call<void>("step");
    return {};
  }

  std::string kind() const override { return kind_; }
  bool is_elementwise() const override { return call<bool>("is_elementwise"); }
  bool reaches_across_parameters() const override { return call<bool>("reaches_across_parameters"); }
  bool needs_sparse_gradients() const override { return call<bool>("needs_sparse_gradients"); }
  bool ignores_gradients() const override { return call<bool>("ignores_gradients"); }
  bool has_state(const at::Tensor& parameter) const override { return call<bool>("has_state", parameter); }
  void erase_state(const at::Tensor& parameter) const override { call<void>("erase_state", parameter); }
  ParameterStates read_states() const override { return by_parameter(call<TreesByPlace>("read_states")); }
  void write_states(const ParameterStates& states) const override { call<void>("write_states", by_place(states)); }

  std::pair<ParameterStates, GlobalState> save_state() const override {
    const auto [states, groups, rest] = call<std::tuple<TreesByPlace, Tree, Tree>>("save_state");
    return {by_parameter(states), {from_python(groups), from_python(rest)}};
  }
  void load_state(const ParameterStates& states, const GlobalState& global) const override {
    call<void>("load_state", by_place(states), to_python(global.groups), to_python(global.rest));
  }

 private:
  ParameterStates by_parameter(const TreesByPlace& trees) const {
    const std::vector<at::Tensor> parameters = parameters_of(*this);
    ParameterStates states;
    for (const auto& [place, tree] : trees)
      states[parameters.at(place).unsafeGetTensorImpl()] = {from_python(tree), kind_};
    return states;
  }

  TreesByPlace by_place(const ParameterStates& states) const {
    TreesByPlace trees;
    for (int place = 0; const at::Tensor& parameter : parameters_of(*this)) {
      const auto found = states.find(parameter.unsafeGetTensorImpl());
      if (found != states.end()) trees[place] = to_python(found->second);
      ++place;
    }
    return trees;
  }

  template <class Result, class... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    return with_gil([&] { return adapter_->attr(method)(arguments...).template cast<Result>(); });
  }

  Object adapter_;
  std::string kind_;
};

}  // namespace

std::unique_ptr<torch::optim::Optimizer> adapt_optimizer(const py::object& adapter) {
  return std::make_unique<PythonOptimizer>(adapter);
}

}  // namespace pipewright::python

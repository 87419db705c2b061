#include "python/bindings/optimizer.h"

namespace pipewright::python {
namespace {

using TensorsByName = std::map<std::string, at::Tensor>;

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
  bool has_state(const at::Tensor& parameter) const override { return call<bool>("has_state", parameter); }

  ParameterState read_state(const at::Tensor& parameter) const override {
    auto [tensors, other] = call<std::pair<TensorsByName, std::string>>("read_state", parameter);
    return {.kind = kind_, .tensors = std::move(tensors), .other_json = std::move(other)};
  }
  void write_state(const at::Tensor& parameter, const ParameterState* state) const override {
    state != nullptr ? call<void>("write_state", parameter, state->tensors, state->other_json)
                     : call<void>("erase_state", parameter);
  }

  std::string read_options() const override { return call<std::string>("read_options"); }
  void write_options(const std::string& json) const override { call<void>("write_options", json); }

 private:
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

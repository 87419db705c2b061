#include "engine/relocation.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "engine/transport/exchange.h"
#include "engine/update/optimizer_state.h"
#include "engine/update/optimizer_step.h"
#include "pipewright/error.h"
#include "proto/step.pb.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

void send_parameter(const ModelCore& core, int to, const at::Tensor& parameter, const Optimizers& optimizers) {
  Group& pipeline = core.pipeline();
  proto::ParameterCargo cargo;
  std::vector<at::Tensor> tensors{parameter};
  cargo.set_has_gradient(parameter.grad().defined());
  if (cargo.has_gradient()) tensors.push_back(parameter.grad());
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    proto::ParameterCargo::State& listed = *cargo.add_states();
    ParameterState state = read_state(optimizer, parameter).value_or(ParameterState());
    // State that is still in its checkpoint is known to every rank.
    if (!state.tensors.empty() && lacks_contents(state.tensors.begin()->second)) state = {};
    listed.set_kind(state.kind);
    listed.set_step(state.step);
    listed.set_other_json(state.other_json);
    for (const auto& [name, tensor] : state.tensors) {
      listed.add_tensors(name);
      tensors.push_back(core.shares() ? core.shares()->cut(tensor, TensorType::of(parameter)) : tensor);
    }
  }
  send_text(pipeline, cargo.SerializeAsString(), to);
  for (const at::Tensor& tensor : tensors) pipeline.send(for_sending(tensor), to)();
}

void receive_parameter(const ModelCore& core, int from, const at::Tensor& parameter, const Optimizers& optimizers) {
  Group& pipeline = core.pipeline();
  const TensorType whole = TensorType::of(parameter);
  const auto receive = [&](const TensorType& type) {
    at::Tensor contents = type.empty();
    pipeline.receive(contents, from)();
    if (contents.strides() == at::IntArrayRef(type.strides)) return contents;
    return at::empty_strided(type.sizes, type.strides, contents.options()).copy_(contents);
  };
  proto::ParameterCargo cargo;
  ABSL_CHECK(cargo.ParseFromString(receive_text(pipeline, from)));
  restore_contents(parameter, receive(whole));
  if (cargo.has_gradient()) parameter.mutable_grad() = receive(whole);
  for (int i = 0; const proto::ParameterCargo::State& listed : cargo.states()) {
    ParameterState state{listed.kind(), listed.step(), {}, listed.other_json()};
    for (const std::string& name : listed.tensors())
      state.tensors[name] = receive(core.shares() ? core.shares()->type_of(whole) : whole);
    if (!state.kind.empty()) write_state(optimizers[i], parameter, state);
    ++i;
  }
}

}  // namespace

void relocate(const ModelCore& core, const Placement& next, const Optimizers& optimizers,
              absl::FunctionRef<std::string(int)> absence) {
  const Site site = core.site();
  const int me = site.pipeline.rank();
  for (int index = 0; index < std::ssize(site.model.parameters()); ++index) {
    const at::Tensor& parameter = site.model.parameters()[index].tensor;
    const int from = site.placement.holders(index).front();
    for (const int to : next.holders(index)) {
      if (site.placement.holds(to, index)) continue;
      if (me == from) send_parameter(core, to, parameter, optimizers);
      if (me == to) receive_parameter(core, from, parameter, optimizers);
    }
    if (next.holds(me, index)) continue;
    release_contents(parameter, absence(index));
    for (torch::optim::Optimizer& optimizer : optimizers) erase_state(optimizer, parameter);
  }
}

uint64_t check_movable(const ModelCore& core, const Optimizers& optimizers) {
  const ModelTensors& model = *core.tensors();
  Digest digest;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    check_optimizer(optimizer);
    if (core.shares()) Shares::check(optimizer);
    const std::vector<const torch::optim::OptimizerOptions*> options = options_by_parameter(model, optimizer);
    for (size_t index = 0; index < options.size(); ++index) {
      digest.add(options[index] != nullptr);
      const ModelTensors::Entry& parameter = model.parameters()[index];
      for (const auto& [name, tensor] : read_state(optimizer, parameter.tensor).value_or(ParameterState()).tensors) {
        const bool is_share =
            core.shares() && tensor.sizes().equals(core.shares()->type_of(TensorType::of(parameter.tensor)).sizes);
        if ((is_share || tensor.sizes() == parameter.tensor.sizes()) && tensor.dtype() == parameter.tensor.dtype())
          continue;
        throw Error(absl::StrCat(
            "an optimizer's ", name, " for '", parameter.name(), "' is ", TensorType::of(tensor).to_string(),
            ", which is not the parameter's type, so it cannot be moved or saved. Make a new optimizer."));
      }
    }
  }
  return digest.value();
}

}  // namespace pipewright

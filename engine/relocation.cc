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

void send_parameter(Group& pipeline, int to, const at::Tensor& parameter, const Optimizers& optimizers) {
  proto::ParameterCargo cargo;
  std::vector<at::Tensor> tensors{parameter};
  cargo.set_has_gradient(parameter.grad().defined());
  if (cargo.has_gradient()) tensors.push_back(parameter.grad());
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    proto::ParameterCargo::State& listed = *cargo.add_states();
    const ParameterState state = read_state(optimizer, parameter).value_or(ParameterState());
    listed.set_kind(state.kind);
    listed.set_step(state.step);
    for (const auto& [name, tensor] : state.tensors) {
      listed.add_tensors(name);
      tensors.push_back(tensor);
    }
  }
  send_text(pipeline, cargo.SerializeAsString(), to);
  for (const at::Tensor& tensor : tensors) pipeline.send(for_sending(tensor), to)();
}

void receive_parameter(Group& pipeline, int from, const at::Tensor& parameter, const Optimizers& optimizers) {
  const TensorType type = TensorType::of(parameter);
  const auto receive = [&] {
    const at::Tensor contents = at::empty(type.sizes, type.dtype);
    pipeline.receive(contents, from)();
    if (contents.strides() == at::IntArrayRef(type.strides)) return contents;
    return at::empty_strided(type.sizes, type.strides, contents.options()).copy_(contents);
  };
  proto::ParameterCargo cargo;
  ABSL_CHECK(cargo.ParseFromString(receive_text(pipeline, from)));
  restore_contents(parameter, receive());
  if (cargo.has_gradient()) parameter.mutable_grad() = receive();
  for (int i = 0; const proto::ParameterCargo::State& listed : cargo.states()) {
    ParameterState state{listed.kind(), listed.step()};
    for (const std::string& name : listed.tensors()) state.tensors[name] = receive();
    if (!state.kind.empty()) write_state(optimizers[i], parameter, state);
    ++i;
  }
}

}  // namespace

void relocate(const Site& site, const Placement& next, const Optimizers& optimizers,
              absl::FunctionRef<std::string(int)> absence) {
  const int me = site.pipeline.rank();
  for (int index = 0; index < std::ssize(site.model.parameters()); ++index) {
    const at::Tensor& parameter = site.model.parameters()[index].tensor;
    const int from = site.placement.holders(index).front();
    for (const int to : next.holders(index)) {
      if (site.placement.holds(to, index)) continue;
      if (me == from) send_parameter(site.pipeline, to, parameter, optimizers);
      if (me == to) receive_parameter(site.pipeline, from, parameter, optimizers);
    }
    if (next.holds(me, index)) continue;
    release_contents(parameter, absence(index));
    for (torch::optim::Optimizer& optimizer : optimizers) optimizer.state().erase(parameter.unsafeGetTensorImpl());
  }
}

uint64_t check_movable(const ModelTensors& model, const Optimizers& optimizers) {
  Digest digest;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    check_optimizer(optimizer);
    const std::vector<const torch::optim::OptimizerOptions*> options = options_by_parameter(model, optimizer);
    for (size_t index = 0; index < options.size(); ++index) {
      digest.add(options[index] != nullptr);
      const ModelTensors::Entry& parameter = model.parameters()[index];
      for (const auto& [name, tensor] : read_state(optimizer, parameter.tensor).value_or(ParameterState()).tensors) {
        if (tensor.sizes() == parameter.tensor.sizes() && tensor.dtype() == parameter.tensor.dtype()) continue;
        throw Error(absl::StrCat("an optimizer's ", name, " for '", parameter.name(), "' is ",
                                 TensorType::of(tensor).to_string(),
                                 ", which is not the parameter's type, so it cannot be moved. Make a new optimizer."));
      }
    }
  }
  return digest.value();
}

}  // namespace pipewright

#include "engine/parameters/relocation.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>

#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/transport/collectives.h"
#include "proto/step.pb.h"
#include "tensors/contents.h"
#include "tensors/device_label.h"

namespace pipewright {
namespace {

// The vector is indexed by optimizer.
using AllStates = std::vector<ParameterStates>;

void send_parameter(const ParameterStore& store, int to, const at::Tensor& parameter, const AllStates& all) {
  proto::ParameterCargo cargo;
  std::vector<at::Tensor> tensors{parameter};
  cargo.set_has_gradient(parameter.grad().defined());
  if (cargo.has_gradient()) tensors.push_back(parameter.grad());
  for (const ParameterStates& states : all) {
    proto::ParameterCargo::State& listed = *cargo.add_states();
    const auto found = states.find(parameter.unsafeGetTensorImpl());
    // State that is still in its checkpoint is known to every rank.
    if (found == states.end() || std::ranges::any_of(std::views::values(found->second.tensors), lacks_contents))
      continue;
    const ParameterState& state = found->second;
    listed.set_kind(state.kind);
    listed.set_step(state.step);
    listed.set_json(state.json);
    for (const auto& [name, tensor] : state.tensors) {
      const bool is_split = store.shards() && is_shardable(name);
      tensors.push_back(is_split ? store.shards()->cut(tensor, TensorType::of(parameter)) : tensor.to_dense());
      const TensorType type = TensorType::of(tensors.back());
      const at::DimVector strides = type.dense() ? type.strides : c10::contiguous_strides(type.sizes);
      proto::ParameterCargo::Tensor& described = *listed.add_tensors();
      described.set_name(name);
      described.set_dtype(static_cast<int>(type.dtype));
      described.mutable_sizes()->Add(type.sizes.begin(), type.sizes.end());
      described.mutable_strides()->Add(strides.begin(), strides.end());
    }
  }
  send_text(store.mesh().pipeline(), cargo.SerializeAsString(), to);
  for (const at::Tensor& tensor : tensors) store.mesh().pipeline().send(for_sending(tensor), to)();
}

void receive_parameter(const Mesh& mesh, int from, const at::Tensor& parameter, AllStates& all) {
  const auto receive = [&](const TensorType& type) {
    at::Tensor contents = type.empty();
    mesh.pipeline().receive(contents, from)();
    if (contents.strides() == at::IntArrayRef(type.strides)) return contents;
    return at::empty_strided(type.sizes, type.strides, contents.options()).copy_(contents);
  };
  proto::ParameterCargo cargo;
  ABSL_CHECK(cargo.ParseFromString(receive_text(mesh.pipeline(), from)));
  restore_contents(parameter, receive(TensorType::of(parameter)));
  if (cargo.has_gradient()) parameter.mutable_grad() = receive(TensorType::of(parameter));
  for (int i = 0; i < cargo.states_size(); ++i) {
    const proto::ParameterCargo::State& listed = cargo.states(i);
    if (listed.kind().empty()) continue;
    ParameterState& state =
        all[i][parameter.unsafeGetTensorImpl()] = {{.json = listed.json()}, listed.kind(), listed.step()};
    for (const proto::ParameterCargo::Tensor& tensor : listed.tensors()) {
      state.tensors[tensor.name()] = receive({.dtype = static_cast<at::ScalarType>(tensor.dtype()),
                                              .sizes = {tensor.sizes().begin(), tensor.sizes().end()},
                                              .strides = {tensor.strides().begin(), tensor.strides().end()}});
    }
  }
}

}  // namespace

void relocate(const ParameterStore& store, const Placement& next, const Optimizers& optimizers,
              absl::FunctionRef<std::string(int)> absence) {
  AllStates all;
  for (const torch::optim::Optimizer& optimizer : optimizers) all.push_back(read_states(optimizer));
  const PipelineRank rank = store.pipeline_rank();
  const int me = rank.pipeline.rank();
  bool received = false;
  for (int index = 0; index < std::ssize(rank.model.parameters()); ++index) {
    const at::Tensor& parameter = rank.model.parameters()[index].tensor;
    const int from = rank.placement.holders(index).front();
    for (const int to : next.holders(index)) {
      if (rank.placement.holds(to, index)) continue;
      if (me == from) send_parameter(store, to, parameter, all);
      if (me == to) receive_parameter(store.mesh(), from, parameter, all);
      received |= me == to;
    }
    if (next.holds(me, index)) continue;
    release_contents(parameter, absence(index));
    set_label(parameter, rank.model.device());
    for (ParameterStates& states : all) states.erase(parameter.unsafeGetTensorImpl());
    for (torch::optim::Optimizer& optimizer : optimizers) erase_state(optimizer, parameter);
  }
  for (size_t i = 0; received && i < optimizers.size(); ++i) write_states(optimizers[i], all[i]);
}

uint64_t check_optimizers(const ParameterStore& store, const Optimizers& optimizers) {
  const ModelTensors& model = *store.tensors();
  Digest digest;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    check_optimizer(optimizer);
    if (store.shards()) OptimizerShards::check(optimizer);
    for (const torch::optim::OptimizerOptions* options : options_by_parameter(model, optimizer))
      digest.add(options != nullptr);
  }
  return digest.value();
}

}  // namespace pipewright

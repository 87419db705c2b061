#include "engine/parameters/relocation.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <c10/util/Type.h>

#include <algorithm>
#include <ranges>

#include "engine/parameters/foreign_optimizer.h"
#include "engine/parameters/offloaded_step.h"
#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/transport/collectives.h"
#include "pipewright/error.h"
#include "proto/step.pb.h"
#include "tensors/contents.h"
#include "tensors/deferred.h"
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
      tensors.push_back(tensor.to_dense());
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

// State that is still in its checkpoint is cut when it is read.
void change_state(AllStates& all, const at::Tensor& parameter,
                  absl::FunctionRef<at::Tensor(const at::Tensor&)> change) {
  for (ParameterStates& states : all) {
    const auto found = states.find(parameter.unsafeGetTensorImpl());
    if (found == states.end()) continue;
    for (auto& [name, tensor] : found->second.tensors) {
      if (is_shardable(name) && !lacks_contents(tensor)) replace_contents(tensor, change(tensor).tensor_data());
    }
  }
}

void make_whole(const ParameterStore& store, int index, AllStates& all) {
  const at::Tensor& parameter = store.tensors()->parameters()[index].tensor;
  change_state(all, parameter, [&](const at::Tensor& state) { return store.whole_state(index, state).cpu(); });
  if (!store.parts().is_cut(index)) return;
  if (parameter.grad().defined()) parameter.mutable_grad() = store.parts().join(index, parameter.grad()).cpu();
  store.tensors()->hold_whole(index, store.parts().join(index, parameter).cpu());
}

void cut(const ParameterStore& store, const Parts& parts, int index, AllStates& all) {
  const at::Tensor& parameter = store.tensors()->parameters()[index].tensor;
  change_state(all, parameter, [&](const at::Tensor& state) { return parts.cut(index, state); });
  if (parameter.grad().defined()) parameter.mutable_grad() = parts.cut(index, parameter.grad());
  store.tensors()->hold_part(index, parts.cut(index, contents_of(parameter)));
}

// Returns the setting under which a rank updates only some elements of a parameter at a time, or null.
const char* setting_that_cuts(const ParameterStore& store) {
  const Mesh& mesh = store.mesh();
  if (mesh.layout().tensor_ranks() > 1) return "tensor_parallel_degree";
  if (mesh.layout().shards() > 1) return "sharded_data_parallel_degree";
  if (store.shards()) return "shard_optimizer_state";
  return offloads_state(mesh) ? "offload_optimizer" : nullptr;
}

}  // namespace

void relocate(const ParameterStore& store, const Placement& next, const Parts& next_parts, const Optimizers& optimizers,
              absl::FunctionRef<std::string(int)> absence) {
  AllStates all;
  for (const torch::optim::Optimizer& optimizer : optimizers) all.push_back(read_states(optimizer));
  const PipelineRank rank = store.pipeline_rank();
  const int me = rank.pipeline.rank();
  bool received = false;
  for (int index = 0; index < std::ssize(rank.model.parameters()); ++index) {
    const at::Tensor& parameter = rank.model.parameters()[index].tensor;
    const bool stays_cut = rank.parts.is_cut(index) && rank.parts.split_of(index) == next_parts.split_of(index) &&
                           rank.placement.holders(index) == next.holders(index);
    if (stays_cut) continue;
    if ((rank.parts.is_cut(index) || next_parts.is_cut(index)) && rank.placement.holds(me, index))
      make_whole(store, index, all);
    const int from = rank.placement.holders(index).front();
    for (const int to : next.holders(index)) {
      if (rank.placement.holds(to, index)) continue;
      if (me == from) send_parameter(store, to, parameter, all);
      if (me == to) receive_parameter(store.mesh(), from, parameter, all);
      received |= me == to;
    }
    if (next.holds(me, index) && next_parts.is_cut(index)) cut(store, next_parts, index, all);
    if (next.holds(me, index)) continue;
    release_contents(parameter, absence(index));
    set_label(parameter, rank.model.device());
    for (ParameterStates& states : all) states.erase(parameter.unsafeGetTensorImpl());
    for (torch::optim::Optimizer& optimizer : optimizers) erase_state(optimizer, parameter);
  }
  for (size_t i = 0; received && i < optimizers.size(); ++i) write_states(optimizers[i], all[i]);
}

bool is_elementwise(const torch::optim::Optimizer& optimizer) {
  const auto* foreign = ForeignOptimizer::of(optimizer);
  return is_stock(optimizer) || (foreign != nullptr && foreign->is_elementwise());
}

void check_fits_layout(const ParameterStore& store, const torch::optim::Optimizer& optimizer) {
  check_optimizer(optimizer);
  const char* setting = setting_that_cuts(store);
  const auto* foreign = ForeignOptimizer::of(optimizer);
  if (setting == nullptr || is_elementwise(optimizer)) return;
  throw Error(absl::StrCat(
      setting, " cannot split ", foreign != nullptr ? foreign->kind() : c10::demangle(typeid(optimizer).name()),
      ", which may need each parameter whole. Use Adam, AdamW, SGD, RMSprop or Adagrad, or turn that setting off.",
      store.mesh().hides_replicas() ? " layout=auto avoids it if prepare is given the optimizer before the first step."
                                    : ""));
}

uint64_t check_optimizers(const ParameterStore& store, const Optimizers& optimizers) {
  const ModelTensors& model = *store.tensors();
  Digest digest;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    check_fits_layout(store, optimizer);
    for (const torch::optim::OptimizerOptions* options : options_by_parameter(model, optimizer))
      digest.add(options != nullptr);
  }
  return digest.value();
}

}  // namespace pipewright

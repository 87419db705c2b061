#include "engine/parameters/optimizer_shards.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <c10/util/Type.h>
#include <torch/optim.h>

#include "engine/parameters/foreign_optimizer.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/transport/collectives.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

// Shards start on a SIMD boundary of the whole tensor, so that a kernel rounds each element as it would unsharded.
constexpr int64_t kAlignment = 64;

at::Tensor empty_as(const TensorType& type, at::Device device) {
  return at::empty_strided(type.sizes, type.strides, at::dtype(type.dtype).device(device));
}

at::Tensor laid_out_as(const at::Tensor& tensor, const TensorType& type) {
  return tensor.layout() == at::kStrided && tensor.strides() == at::IntArrayRef(type.strides)
             ? tensor
             : empty_as(type, tensor.device()).copy_(tensor.to_dense());
}

// Replicas agree on the model's order, but each optimizer has the order in which its rank registered the parameters.
std::vector<at::Tensor> in_order_of(const ModelTensors& model, std::vector<at::Tensor> parameters) {
  absl::flat_hash_map<const c10::TensorImpl*, size_t> places;
  for (const ModelTensors::Entry& entry : model.parameters())
    places.try_emplace(entry.tensor.unsafeGetTensorImpl(), places.size());
  for (const at::Tensor& parameter : parameters) places.try_emplace(parameter.unsafeGetTensorImpl(), places.size());
  std::ranges::sort(parameters, {}, [&](const at::Tensor& one) { return places.at(one.unsafeGetTensorImpl()); });
  return parameters;
}

}  // namespace

void OptimizerShards::check(const torch::optim::Optimizer& optimizer) {
  const auto* foreign = ForeignOptimizer::of(optimizer);
  if (is_stock(optimizer) || (foreign != nullptr && foreign->is_elementwise())) return;
  throw Error(
      absl::StrCat("shard_optimizer_state cannot split ",
                   foreign != nullptr ? foreign->kind() : c10::demangle(typeid(optimizer).name()),
                   ", which may need each parameter whole. Use Adam, AdamW, SGD, RMSprop or Adagrad, or turn it off."));
}

std::pair<int64_t, int64_t> OptimizerShards::range(int64_t elements, int replica) const {
  const int64_t length = at::divup(elements, kAlignment * replicas_.size()) * kAlignment;
  return {std::min(replica * length, elements), std::min((replica + 1) * length, elements)};
}

at::Tensor OptimizerShards::view(const at::Tensor& dense, int replica) const {
  const auto [begin, end] = range(dense.numel(), replica);
  return dense.tensor_data().as_strided({end - begin}, {1}, dense.storage_offset() + begin).tensor_data();
}

TensorType OptimizerShards::type_of(const TensorType& whole) const {
  const auto [begin, end] = range(whole.numel(), replicas_.rank());
  return {.dtype = whole.dtype, .sizes = {end - begin}, .strides = {1}};
}

at::Tensor OptimizerShards::cut(const at::Tensor& tensor, const TensorType& parameter) const {
  if (tensor.sizes() == at::IntArrayRef(type_of(parameter).sizes)) return tensor;
  return view(laid_out_as(tensor, parameter), replicas_.rank()).clone();
}

at::Tensor OptimizerShards::join(const at::Tensor& shard, const TensorType& parameter) const {
  at::Tensor whole = empty_as(parameter, device_);
  view(whole, replicas_.rank()).copy_(cut(shard, parameter));
  exchange({&whole, 1});
  return whole;
}

void OptimizerShards::exchange(std::span<const at::Tensor> tensors) const {
  std::vector<Shared> shared;
  for (const at::Tensor& tensor : tensors) {
    for (int replica = 0; replica < replicas_.size(); ++replica) shared.push_back({view(tensor, replica), replica});
  }
  broadcast_all(replicas_, shared);
}

// Adagrad makes its state when it is constructed, and a program may have loaded some.
void OptimizerShards::cut_whole_state(torch::optim::Optimizer& optimizer) const {
  ParameterStates states = read_states(optimizer);
  bool changed = false;
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    const auto state = states.find(parameter.unsafeGetTensorImpl());
    if (!parameter.grad().defined() || state == states.end()) continue;
    for (auto& [name, tensor] : state->second.tensors) {
      const at::Tensor shard = is_shardable(name) ? cut(tensor, TensorType::of(parameter)) : tensor;
      changed |= !shard.is_same(std::exchange(tensor, shard));
    }
  }
  if (changed) write_states(optimizer, states);
}

// While the optimizer steps, each parameter's data is replaced by its shard.
void OptimizerShards::step(const ModelTensors& model, torch::optim::Optimizer& optimizer) const {
  cut_whole_state(optimizer);
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> wholes;
  const absl::Cleanup restore = [&] {
    for (size_t i = 0; i < parameters.size(); ++i) {
      parameters[i].mutable_grad().reset();
      parameters[i].set_data(wholes[i]);
    }
  };
  for (const at::Tensor& parameter : in_order_of(model, parameters_of(optimizer))) {
    if (!parameter.grad().defined()) continue;
    const at::Tensor gradient = view(laid_out_as(parameter.grad(), TensorType::of(parameter)), replicas_.rank());
    wholes.push_back(parameter.tensor_data());
    parameters.push_back(parameter);
    parameter.set_data(view(parameter, replicas_.rank()));
    parameter.mutable_grad() = gradient;
  }
  step_optimizer(optimizer);
  exchange(wholes);
}

}  // namespace pipewright

#include "engine/parameters/optimizer_shards.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <absl/cleanup/cleanup.h>

#include "engine/parameters/optimizer_state.h"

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

void OptimizerShards::exchange(std::span<const at::Tensor> bucket) const {
  // The first replica's shards are the longest.
  std::vector<int64_t> starts{0};
  for (const at::Tensor& tensor : bucket) starts.push_back(starts.back() + range(tensor.numel(), 0).second);
  const at::Tensor all = at::empty({replicas_.size(), starts.back()}, bucket.front().options());
  const auto copy = [&](int replica) {
    std::vector<at::Tensor> shards;
    std::vector<at::Tensor> slots;
    for (size_t i = 0; i < bucket.size(); ++i)
      slots.push_back(all[replica].narrow(0, starts[i], shards.emplace_back(view(bucket[i], replica)).numel()));
    replica == replicas_.rank() ? at::_foreach_copy_(slots, shards) : at::_foreach_copy_(shards, slots);
  };
  copy(replicas_.rank());
  replicas_.all_gather(all, all[replicas_.rank()])();
  for (int replica = 0; replica < replicas_.size(); ++replica) {
    if (replica != replicas_.rank()) copy(replica);
  }
}

void OptimizerShards::step(const ModelTensors& model, torch::optim::Optimizer& optimizer,
                           absl::FunctionRef<void()> step) const {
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
  step();
  for (size_t begin = 0, end = 0; begin < wholes.size(); begin = end) {
    for (int64_t bytes = 0; end < wholes.size() && bytes < std::max<int64_t>(bucket_bytes_, 1) &&
                            wholes[end].dtype() == wholes[begin].dtype();
         ++end)
      bytes += static_cast<int64_t>(wholes[end].nbytes());
    exchange(std::span(wholes).subspan(begin, end - begin));
  }
}

}  // namespace pipewright

#include "engine/parameters/weight_copies.h"

#include "tensors/deferred.h"

namespace pipewright {

at::Tensor WeightCopies::get(int parameter, const at::Tensor& weight, at::ScalarType dtype) {
  if (weight.scalar_type() == dtype) return contents_of(weight);
  // A deferred weight is not to be held, in any dtype.
  if (source_of(weight) != nullptr) return contents_of(weight).to(dtype);
  Copy& copy = copies_[{parameter, dtype}];
  if (!copy.tensor.defined()) copy = {weight.tensor_data().to(dtype), WriteWatch(weight)};
  return copy.tensor.tensor_data();
}

void WeightCopies::drop_outdated(const ModelTensors& model) {
  std::erase_if(copies_, [&](const auto& entry) {
    const at::Tensor& weight = model.parameters()[entry.first.first].tensor;
    const auto& [copy, watch] = entry.second;
    return !watch.vouches_for(weight) || copy.sizes() != weight.sizes() || copy.strides() != weight.strides();
  });
}

void WeightCopies::drop(int parameter) {
  copies_.erase(copies_.lower_bound({parameter, {}}), copies_.lower_bound({parameter + 1, {}}));
}

int64_t WeightCopies::bytes() const {
  size_t bytes = 0;
  for (const auto& [key, copy] : copies_) bytes += copy.tensor.nbytes();
  return static_cast<int64_t>(bytes);
}

}  // namespace pipewright

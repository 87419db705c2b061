#include "engine/parameters/parameter_norms.h"

#include <ATen/ATen.h>

#include <cmath>

#include "tensors/deferred.h"
#include "tensors/transfers.h"

namespace pipewright {

std::map<std::string, double> parameter_norms(const ParameterStore& store, bool of_gradients) {
  const std::vector<ModelTensors::Entry>& parameters = store.tensors()->parameters();
  std::vector<at::Tensor> own(parameters.size());
  std::vector<at::Tensor*> measured;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const at::Tensor& tensor = of_gradients ? parameters[index].tensor.grad() : parameters[index].tensor;
    if (!store.is_counted_here(index) || !tensor.defined()) continue;
    own[index] = at::linalg_vector_norm(contents_of(tensor), 2, std::nullopt, false, widened(tensor.scalar_type()));
    measured.push_back(&own[index]);
  }
  download(measured);

  // For each parameter, these are the sum of the squares, and how many ranks have added to it.
  std::vector<double> sums(2 * parameters.size());
  for (size_t i = 0; i < own.size(); ++i) {
    if (!own[i].defined()) continue;
    sums[2 * i] = std::pow(own[i].item<double>(), 2);
    sums[2 * i + 1] = 1;
  }
  store.mesh().model_copy().all_reduce(at::from_blob(sums.data(), {std::ssize(sums)}, at::kDouble))();
  std::map<std::string, double> norms;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (sums[2 * i + 1] > 0) norms[parameters[i].name()] = std::sqrt(sums[2 * i]);
  }
  return norms;
}

}  // namespace pipewright

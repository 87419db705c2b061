#include "engine/parameters/gradient_norm.h"

#include <ATen/ATen.h>

#include <cmath>

#include "engine/parameters/scale_and_square.h"

namespace pipewright {

void GradientNorm::remember(double squares) {
  forget();
  squares_ = squares;
  for (const ModelTensors::Entry& parameter : store_.tensors()->parameters())
    seen_.push_back({parameter.tensor.grad(), WriteWatch(parameter.tensor.grad())});
}

void GradientNorm::forget() {
  squares_.reset();
  seen_.clear();
}

double GradientNorm::clip(double max_norm) {
  has_clipped_ = true;
  const at::Tensor total = at::full({1}, own_squares(), at::kDouble);
  forget();
  store_.mesh().model_copy().all_reduce(total)();
  const double norm = std::sqrt(total.item<double>());

  const double factor = max_norm / (norm + 1e-6);
  std::vector<at::Tensor> gradients;
  for (const ModelTensors::Entry& parameter : store_.tensors()->parameters()) {
    if (factor < 1 && parameter.tensor.grad().defined()) gradients.push_back(parameter.tensor.grad());
  }
  if (!gradients.empty()) at::_foreach_mul_(gradients, factor);
  return norm;
}

double GradientNorm::own_squares() const {
  const std::vector<ModelTensors::Entry>& parameters = store_.tensors()->parameters();
  const auto is_as_seen = [](const ModelTensors::Entry& parameter, const Seen& seen) {
    const at::Tensor& gradient = parameter.tensor.grad();
    return gradient.is_same(seen.gradient) && (!gradient.defined() || seen.watch.vouches_for(gradient));
  };
  if (squares_ && std::ranges::equal(parameters, seen_, is_as_seen)) return *squares_;

  const RankDevice& device = store_.mesh().device();
  std::vector<at::Tensor> squares;
  for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
    const at::Tensor& gradient = parameters[parameter].tensor.grad();
    if (gradient.defined() && store_.is_counted_here(parameter))
      squares.push_back(scale_and_square(device, gradient, 1));
  }
  return total_of_squares(device, squares).item<double>();
}

}  // namespace pipewright

#include "engine/step/verification.h"

#include <ATen/ATen.h>
#include <absl/strings/str_format.h>

#include <cmath>

namespace pipewright {
namespace {

// A gradient that is nothing but rounding, as that of attention's key bias is, is measured against this share of the
// largest one.
constexpr double kLeastShare = 1e-3;

}  // namespace

std::string Verification::to_string() const {
  return absl::StrFormat(
      "The loss is %.9g, and %.9g as one microbatch without rewrites. %s%s", loss, reference_loss,
      worst_parameter.empty()
          ? "No parameter has a gradient."
          : absl::StrFormat("The gradient of '%s' differs most, by %.2g of its norm.", worst_parameter, error),
      has_draws ? " The step draws random numbers, which differ between the two; turn dropout off to compare." : "");
}

std::vector<at::Tensor> exchange_gradients(const ModelTensors& model, std::vector<at::Tensor> gradients) {
  gradients.resize(model.parameters().size());
  for (size_t i = 0; i < gradients.size(); ++i) std::swap(model.parameters()[i].tensor.mutable_grad(), gradients[i]);
  return gradients;
}

void compare_gradients(const ParameterStore& store, std::span<const at::Tensor> found,
                       std::span<const at::Tensor> expected, Verification& verification) {
  const auto norm_of = [](const at::Tensor& tensor) { return tensor.defined() ? tensor.norm().item<double>() : 0; };
  const auto count = static_cast<int>(found.size());
  const at::Tensor norms = at::zeros({count, 2}, at::kDouble);
  auto of = norms.accessor<double, 2>();
  for (int i = 0; i < count; ++i) {
    if (!store.is_counted_here(i)) continue;
    const bool has_both = found[i].defined() && expected[i].defined();
    of[i][0] = has_both ? norm_of(found[i] - expected[i]) : norm_of(found[i]) + norm_of(expected[i]);
    of[i][1] = norm_of(expected[i]);
  }
  store.mesh().model_copy().all_reduce(norms.square_())();
  norms.sqrt_();

  const double least = count == 0 ? 0 : kLeastShare * norms.select(1, 1).nan_to_num().max().item<double>();
  for (int i = 0; i < count && !std::isnan(verification.error); ++i) {
    if (of[i][0] == 0 && of[i][1] == 0) continue;
    const double error = of[i][0] / std::max(of[i][1], least);
    if (!verification.worst_parameter.empty() && error <= verification.error) continue;
    verification.worst_parameter = store.tensors()->parameters()[i].name();
    verification.error = error;
  }
}

}  // namespace pipewright

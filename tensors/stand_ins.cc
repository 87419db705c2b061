#include "tensors/stand_ins.h"

#include <ATen/ATen.h>

#include "pipewright/error.h"
#include "tensors/contents.h"
#include "tensors/deferred.h"

namespace pipewright {
namespace {

struct NoValues final : Source {
  at::Tensor read(const TensorType& /*type*/) const override {
    throw Error(
        "the step function reads an activation (item, nonzero, a boolean index), and a module on the meta device has "
        "no weights to compute it with. Trace a module that has weights, or one made inside `deferred`.");
  }
};

}  // namespace

StandIns::StandIns(const torch::nn::Module& module) {
  const auto replace = [&](const at::Tensor& tensor, const at::Tensor& stand_in) {
    replaced_.emplace_back(tensor, tensor.tensor_data());
    replace_contents(tensor, stand_in);
  };
  for (const at::Tensor& buffer : module.buffers()) {
    if (buffer.is_meta()) replace(buffer, at::ones(buffer.sizes(), buffer.scalar_type()));
  }
  for (const at::Tensor& parameter : module.parameters()) {
    if (parameter.is_meta())
      replace(parameter, without_contents(TensorType::of(parameter), deferred_storage(std::make_shared<NoValues>())));
  }
}

StandIns::~StandIns() {
  for (const auto& [tensor, original] : replaced_) replace_contents(tensor, original);
}

}  // namespace pipewright

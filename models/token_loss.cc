#include "models/token_loss.h"

#include <torch/nn/functional/loss.h>

namespace pipewright::models {

at::Tensor token_loss(const at::Tensor& logits, const at::Tensor& labels) {
  namespace functional = torch::nn::functional;
  return functional::cross_entropy(logits.flatten(0, -2), labels.flatten(),
                                   functional::CrossEntropyFuncOptions().ignore_index(kIgnoredLabel));
}

}  // namespace pipewright::models

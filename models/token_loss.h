#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace pipewright::models {

// This label marks a position that the loss leaves out, such as padding.
inline constexpr int64_t kIgnoredLabel = -100;

// Returns the mean cross-entropy of `logits` [..., vocabulary] against `labels` [...], over the labels that are not
// ignored.
at::Tensor token_loss(const at::Tensor& logits, const at::Tensor& labels);

}  // namespace pipewright::models

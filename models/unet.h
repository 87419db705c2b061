#pragma once

#include <torch/nn.h>

#include <cstdint>

namespace pipewright::models {

struct UNetOptions {
  int64_t channels;
  int64_t classes;
  int64_t width;  // The model has this many channels at full resolution. They double at each level.
  int64_t depth;  // The resolution is halved this many times.
};

// The model is a U-Net for segmentation, with batch norm and in-place ReLU. Each level on the way down feeds its twin
// on the way up. Its modules are stem, down.N, up.N (the coarsest first) and head.
class UNetImpl : public torch::nn::Module {
 public:
  explicit UNetImpl(const UNetOptions& options);

  // Maps images [batch, channels, h, w] to logits [batch, classes, h, w]. Neither side may be shorter than 2^depth.
  at::Tensor forward(const at::Tensor& images);

 private:
  torch::nn::Sequential stem_;
  torch::nn::ModuleList down_;
  torch::nn::ModuleList up_;
  torch::nn::Conv2d head_;
};
TORCH_MODULE(UNet);

}  // namespace pipewright::models

#include "models/unet.h"

#include <memory>
#include <vector>

namespace pipewright::models {
namespace {

namespace nn = torch::nn;

nn::Sequential double_convolution(int64_t inputs, int64_t outputs) {
  nn::Sequential layers;
  for (const int64_t channels : {inputs, outputs}) {
    layers->push_back(nn::Conv2d(nn::Conv2dOptions(channels, outputs, 3).padding(1).bias(false)));
    layers->push_back(nn::BatchNorm2d(outputs));
    layers->push_back(nn::ReLU(nn::ReLUOptions().inplace(true)));
  }
  return layers;
}

// Brings 2 × width channels up to the resolution of a skip of `width` channels, and merges the two.
class Up : public nn::Module {
 public:
  explicit Up(int64_t width)
      : upsample_(register_module("upsample",
                                  nn::ConvTranspose2d(nn::ConvTranspose2dOptions(2 * width, width, 2).stride(2)))),
        merge_(register_module("merge", double_convolution(2 * width, width))) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& skip) {
    // Naming the size restores the row or column that pooling dropped from an odd side.
    return merge_->forward(torch::cat({skip, upsample_(x, skip.sizes())}, /*dim=*/1));
  }

 private:
  nn::ConvTranspose2d upsample_;
  nn::Sequential merge_;
};

}  // namespace

UNetImpl::UNetImpl(const UNetOptions& options)
    : stem_(register_module("stem", double_convolution(options.channels, options.width))),
      down_(register_module("down", nn::ModuleList())),
      up_(register_module("up", nn::ModuleList())),
      head_(register_module("head", nn::Conv2d(options.width, options.classes, 1))) {
  int64_t width = options.width;
  for (int64_t level = 0; level < options.depth; ++level, width *= 2) {
    down_->push_back(double_convolution(width, 2 * width));
  }
  while (width > options.width) {
    width /= 2;
    up_->push_back(std::make_shared<Up>(width));
  }
}

at::Tensor UNetImpl::forward(const at::Tensor& images) {
  std::vector<at::Tensor> skips;
  at::Tensor x = stem_->forward(images);
  for (const auto& level : *down_) {
    skips.push_back(x);
    x = level->as<nn::Sequential>()->forward(torch::max_pool2d(x, 2));
  }
  for (const auto& level : *up_) {
    x = level->as<Up>()->forward(x, skips.back());
    skips.pop_back();
  }
  return head_(x);
}

}  // namespace pipewright::models

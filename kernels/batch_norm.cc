#include "kernels/batch_norm.h"

#include "kernels/loops.h"

namespace pipewright::kernels {

BatchNorm::BatchNorm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, double epsilon, bool relu)
    : x_(x.contiguous(at::MemoryFormat::ChannelsLast)),
      width_(x.size(1)),
      rows_(x.numel() / width_),
      relu_(relu),
      shift_(packed(bias)) {
  mean_ = sum_over_rows(rows_, width_, [&](int64_t begin, int64_t end, float* sums) {
    cpu::sum_columns(floats(x_, begin * width_), end - begin, width_, sums);
  });
  mean_.div_(rows_);
  variance_ = sum_over_rows(rows_, width_, [&](int64_t begin, int64_t end, float* sums) {
    cpu::sum_squared_deviations(floats(x_, begin * width_), floats(mean_), end - begin, width_, sums);
  });
  variance_.div_(rows_);
  inverse_deviation_ = (variance_ + epsilon).rsqrt_();
  scale_ = inverse_deviation_ * weight;
}

at::Tensor BatchNorm::unbiased_variance() const { return variance_ * (static_cast<double>(rows_) / (rows_ - 1)); }

cpu::Channels BatchNorm::channels() const { return {width_, floats(mean_), floats(scale_), floats(shift_), relu_}; }

at::Tensor BatchNorm::forward() const {
  at::Tensor y = at::empty_like(x_, at::MemoryFormat::ChannelsLast);
  for_rows(rows_, width_, [&](int64_t begin, int64_t end) {
    cpu::scale_channels(channels(), floats(x_, begin * width_), end - begin, floats(y, begin * width_));
  });
  return y;
}

NormGradients BatchNorm::backward(const at::Tensor& dy) const {
  const at::Tensor gradient = dy.contiguous(at::MemoryFormat::ChannelsLast);
  const at::Tensor sums = sum_over_rows(rows_, 2 * width_, [&](int64_t begin, int64_t end, float* sums) {
    cpu::sum_channel_gradients(channels(), floats(x_, begin * width_), floats(gradient, begin * width_), end - begin,
                               sums, sums + width_);
  });
  NormGradients result{.x = at::empty_like(x_, at::MemoryFormat::ChannelsLast),
                       .weight = sums.slice(0, width_) * inverse_deviation_,
                       .bias = sums.slice(0, 0, width_)};
  const at::Tensor offset = result.bias / rows_;
  const at::Tensor slope = (result.weight * inverse_deviation_).div_(rows_);
  for_rows(rows_, width_, [&](int64_t begin, int64_t end) {
    cpu::scale_channels_backward(channels(), floats(offset), floats(slope), floats(x_, begin * width_),
                                 floats(gradient, begin * width_), end - begin, floats(result.x, begin * width_));
  });
  return result;
}

}  // namespace pipewright::kernels

#pragma once

#include <torch/nn.h>

#include <cstdint>
#include <memory>

namespace pipewright::models {

struct EncoderDecoderOptions {
  int64_t vocabulary;
  int64_t positions;  // No source or target may be longer than this.
  int64_t width;
  int64_t layers;  // The encoder and the decoder each have this many.
  int64_t heads;
  double dropout;
};

// The model is a pre-norm Transformer for translation. One embedding serves the encoder, the decoder and the head, and
// every decoder layer reads the encoder's output. Its modules are embedding, positions, encoder.N, encoder_norm,
// decoder.N and decoder_norm.
class EncoderDecoderImpl : public torch::nn::Module {
 public:
  explicit EncoderDecoderImpl(const EncoderDecoderOptions& options);

  // Each mask has the shape of its ids, [batch, length], and is true for a real token and false for padding. Returns
  // logits [batch, target length, vocabulary].
  at::Tensor forward(const at::Tensor& source, const at::Tensor& source_mask, const at::Tensor& target,
                     const at::Tensor& target_mask);

 private:
  class Positions;

  at::Tensor embed(const at::Tensor& ids);

  EncoderDecoderOptions options_;
  torch::nn::Embedding embedding_;
  std::shared_ptr<Positions> positions_;
  torch::nn::ModuleList encoder_;
  torch::nn::LayerNorm encoder_norm_;
  torch::nn::ModuleList decoder_;
  torch::nn::LayerNorm decoder_norm_;
};
TORCH_MODULE(EncoderDecoder);

}  // namespace pipewright::models

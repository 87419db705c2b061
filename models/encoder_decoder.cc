#include "models/encoder_decoder.h"

#include <cmath>

#include "models/attention.h"

namespace pipewright::models {
namespace {

namespace nn = torch::nn;

nn::LayerNorm layer_norm(const EncoderDecoderOptions& options) {
  return nn::LayerNorm(nn::LayerNormOptions({options.width}));
}

// The sublayer computes x + attention(norm(x), memory). Without a memory, it attends to norm(x).
class AttentionSublayer : public nn::Module {
 public:
  explicit AttentionSublayer(const EncoderDecoderOptions& options)
      : heads_(options.heads),
        dropout_(options.dropout),
        norm_(register_module("norm", layer_norm(options))),
        query_(register_module("query", nn::Linear(options.width, options.width))),
        // A bias would shift all of a query's scores alike, which the softmax undoes.
        key_(register_module("key", nn::Linear(nn::LinearOptions(options.width, options.width).bias(false)))),
        value_(register_module("value", nn::Linear(options.width, options.width))),
        output_(register_module("output", nn::Linear(options.width, options.width))) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& mask, const at::Tensor& memory = {}) {
    const at::Tensor normed = norm_(x);
    const at::Tensor& attended = memory.defined() ? memory : normed;
    const at::Tensor query = query_(normed);
    const at::Tensor key = key_(attended);
    const at::Tensor value = value_(attended);
    const at::Tensor mixed =
        attend(query, key, value, {.heads = heads_, .dropout = is_training() ? dropout_ : 0, .mask = mask});
    return x + torch::dropout(output_(mixed), dropout_, is_training());
  }

 private:
  int64_t heads_;
  double dropout_;
  nn::LayerNorm norm_;
  nn::Linear query_;
  nn::Linear key_;
  nn::Linear value_;
  nn::Linear output_;
};

class FeedForwardSublayer : public nn::Module {
 public:
  explicit FeedForwardSublayer(const EncoderDecoderOptions& options)
      : dropout_(options.dropout),
        norm_(register_module("norm", layer_norm(options))),
        expand_(register_module("expand", nn::Linear(options.width, 4 * options.width))),
        contract_(register_module("contract", nn::Linear(4 * options.width, options.width))) {}

  at::Tensor forward(const at::Tensor& x) {
    return x + torch::dropout(contract_(torch::gelu(expand_(norm_(x)))), dropout_, is_training());
  }

 private:
  double dropout_;
  nn::LayerNorm norm_;
  nn::Linear expand_;
  nn::Linear contract_;
};

class EncoderLayer : public nn::Module {
 public:
  explicit EncoderLayer(const EncoderDecoderOptions& options)
      : self_attention_(register_module("self_attention", std::make_shared<AttentionSublayer>(options))),
        feed_forward_(register_module("feed_forward", std::make_shared<FeedForwardSublayer>(options))) {}

  at::Tensor forward(const at::Tensor& x, const at::Tensor& mask) {
    return feed_forward_->forward(self_attention_->forward(x, mask));
  }

 private:
  std::shared_ptr<AttentionSublayer> self_attention_;
  std::shared_ptr<FeedForwardSublayer> feed_forward_;
};

class DecoderLayer : public nn::Module {
 public:
  explicit DecoderLayer(const EncoderDecoderOptions& options)
      : self_attention_(register_module("self_attention", std::make_shared<AttentionSublayer>(options))),
        cross_attention_(register_module("cross_attention", std::make_shared<AttentionSublayer>(options))),
        feed_forward_(register_module("feed_forward", std::make_shared<FeedForwardSublayer>(options))) {}

  at::Tensor forward(at::Tensor x, const at::Tensor& mask, const at::Tensor& memory, const at::Tensor& memory_mask) {
    x = self_attention_->forward(x, mask);
    x = cross_attention_->forward(x, memory_mask, memory);
    return feed_forward_->forward(x);
  }

 private:
  std::shared_ptr<AttentionSublayer> self_attention_;
  std::shared_ptr<AttentionSublayer> cross_attention_;
  std::shared_ptr<FeedForwardSublayer> feed_forward_;
};

// Turns a padding mask [batch, keys] into an attention mask [batch, 1, 1, keys].
at::Tensor over_keys(const at::Tensor& mask) { return mask.unsqueeze(1).unsqueeze(2); }

}  // namespace

// The module holds learnt position embeddings. It is passed the shape of the ids, and no tensor.
class EncoderDecoderImpl::Positions : public nn::Module {
 public:
  explicit Positions(const EncoderDecoderOptions& options)
      : weight_(register_parameter("weight", torch::randn({options.positions, options.width}))) {}

  at::Tensor forward(at::IntArrayRef shape) const {
    TORCH_CHECK(shape.size() == 2 && shape[1] <= weight_.size(0), "the encoder-decoder was given ids of shape ", shape,
                ". Pass [batch, length], with length at most ", weight_.size(0), ".");
    return weight_.narrow(0, 0, shape[1]);
  }

 private:
  at::Tensor weight_;
};

EncoderDecoderImpl::EncoderDecoderImpl(const EncoderDecoderOptions& options)
    : options_(options),
      embedding_(register_module("embedding", nn::Embedding(options.vocabulary, options.width))),
      positions_(register_module("positions", std::make_shared<Positions>(options))),
      encoder_(register_module("encoder", nn::ModuleList())),
      encoder_norm_(register_module("encoder_norm", layer_norm(options))),
      decoder_(register_module("decoder", nn::ModuleList())),
      decoder_norm_(register_module("decoder_norm", layer_norm(options))) {
  for (int64_t i = 0; i < options.layers; ++i) {
    encoder_->push_back(std::make_shared<EncoderLayer>(options));
    decoder_->push_back(std::make_shared<DecoderLayer>(options));
  }
  // The embedding starts small enough to serve as the head; embed() scales it back up.
  nn::init::normal_(embedding_->weight, 0, 1 / std::sqrt(options.width));
}

at::Tensor EncoderDecoderImpl::embed(const at::Tensor& ids) {
  const at::Tensor tokens = embedding_(ids) * std::sqrt(options_.width);
  return torch::dropout(tokens + positions_->forward(ids.sizes()), options_.dropout, is_training());
}

at::Tensor EncoderDecoderImpl::forward(const at::Tensor& source, const at::Tensor& source_mask,
                                       const at::Tensor& target, const at::Tensor& target_mask) {
  const at::Tensor memory_mask = over_keys(source_mask);
  at::Tensor memory = embed(source);
  for (const auto& layer : *encoder_) memory = layer->as<EncoderLayer>()->forward(memory, memory_mask);
  memory = encoder_norm_(memory);

  const int64_t length = target.size(1);
  const at::Tensor causal = torch::ones({length, length}, target_mask.options()).tril();
  const at::Tensor mask = over_keys(target_mask) & causal;
  at::Tensor x = embed(target);
  for (const auto& layer : *decoder_) x = layer->as<DecoderLayer>()->forward(x, mask, memory, memory_mask);
  return torch::linear(decoder_norm_(x), embedding_->weight);
}

}  // namespace pipewright::models

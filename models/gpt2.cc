#include "models/gpt2.h"

#include <array>
#include <cmath>
#include <memory>

#include "models/attention.h"

namespace pipewright::models {
namespace {

namespace nn = torch::nn;

struct Preset {
  std::string_view name;
  Gpt2Options options;
};

constexpr std::array kPresets = {
    Preset{"gpt2-tiny", {.vocabulary = 256, .positions = 128, .width = 64, .layers = 4, .heads = 4, .dropout = 0}},
    Preset{"gpt2", {.vocabulary = 50257, .positions = 1024, .width = 768, .layers = 12, .heads = 12, .dropout = 0.1}},
    Preset{"gpt2-medium",
           {.vocabulary = 50257, .positions = 1024, .width = 1024, .layers = 24, .heads = 16, .dropout = 0.1}},
    Preset{"gpt2-large",
           {.vocabulary = 50257, .positions = 1024, .width = 1280, .layers = 36, .heads = 20, .dropout = 0.1}},
};

// A projection is a linear layer whose weight is [inputs, outputs], as in the published checkpoints. Gpt2Impl
// initialises it.
class ProjectionImpl : public nn::Module {
 public:
  ProjectionImpl(int64_t inputs, int64_t outputs)
      : weight_(register_parameter("weight", torch::empty({inputs, outputs}))),
        bias_(register_parameter("bias", torch::empty({outputs}))) {}

  at::Tensor forward(const at::Tensor& x) const { return torch::linear(x, weight_.t(), bias_); }

 private:
  at::Tensor weight_;
  at::Tensor bias_;
};
TORCH_MODULE(Projection);

class Attention : public nn::Module {
 public:
  explicit Attention(const Gpt2Options& options)
      : heads_(options.heads),
        dropout_(options.dropout),
        c_attn_(register_module("c_attn", Projection(options.width, 3 * options.width))),
        c_proj_(register_module("c_proj", Projection(options.width, options.width))) {}

  at::Tensor forward(const at::Tensor& x) {
    const std::vector<at::Tensor> qkv = c_attn_(x).chunk(3, /*dim=*/2);
    const at::Tensor mixed =
        attend(qkv[0], qkv[1], qkv[2], {.heads = heads_, .dropout = is_training() ? dropout_ : 0, .causal = true});
    return torch::dropout(c_proj_(mixed), dropout_, is_training());
  }

 private:
  int64_t heads_;
  double dropout_;
  Projection c_attn_;
  Projection c_proj_;
};

class Mlp : public nn::Module {
 public:
  explicit Mlp(const Gpt2Options& options)
      : dropout_(options.dropout),
        c_fc_(register_module("c_fc", Projection(options.width, 4 * options.width))),
        c_proj_(register_module("c_proj", Projection(4 * options.width, options.width))) {}

  at::Tensor forward(const at::Tensor& x) {
    return torch::dropout(c_proj_(torch::gelu(c_fc_(x), "tanh")), dropout_, is_training());
  }

 private:
  double dropout_;
  Projection c_fc_;
  Projection c_proj_;
};

class Block : public nn::Module {
 public:
  explicit Block(const Gpt2Options& options)
      : ln_1_(register_module("ln_1", nn::LayerNorm(nn::LayerNormOptions({options.width})))),
        attn_(register_module("attn", std::make_shared<Attention>(options))),
        ln_2_(register_module("ln_2", nn::LayerNorm(nn::LayerNormOptions({options.width})))),
        mlp_(register_module("mlp", std::make_shared<Mlp>(options))) {}

  at::Tensor forward(at::Tensor x) {
    x = x + attn_->forward(ln_1_(x));
    return x + mlp_->forward(ln_2_(x));
  }

 private:
  nn::LayerNorm ln_1_;
  std::shared_ptr<Attention> attn_;
  nn::LayerNorm ln_2_;
  std::shared_ptr<Mlp> mlp_;
};

}  // namespace

std::optional<Gpt2Options> gpt2_preset(std::string_view name) {
  for (const Preset& preset : kPresets) {
    if (preset.name == name) return preset.options;
  }
  return std::nullopt;
}

std::vector<std::string> gpt2_preset_names() {
  std::vector<std::string> names;
  names.reserve(kPresets.size());
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

Gpt2Impl::Gpt2Impl(const Gpt2Options& options)
    : options_(options),
      wte_(register_module("wte", nn::Embedding(options.vocabulary, options.width))),
      wpe_(register_module("wpe", nn::Embedding(options.positions, options.width))),
      h_(register_module("h", nn::ModuleList())),
      ln_f_(register_module("ln_f", nn::LayerNorm(nn::LayerNormOptions({options.width})))) {
  for (int64_t i = 0; i < options.layers; ++i) h_->push_back(std::make_shared<Block>(options));
  initialize();
}

// The projections that add to the residual stream start smaller, so that its variance does not grow with depth.
void Gpt2Impl::initialize() {
  constexpr double kDeviation = 0.02;
  const double residual_deviation = kDeviation / std::sqrt(2.0 * static_cast<double>(options_.layers));
  for (const auto& parameter : named_parameters()) {
    const std::string& name = parameter.key();
    if (name.ends_with(".bias")) {
      nn::init::zeros_(parameter.value());
    } else if (parameter->dim() == 2) {
      nn::init::normal_(parameter.value(), 0, name.ends_with("c_proj.weight") ? residual_deviation : kDeviation);
    }
  }
}

at::Tensor Gpt2Impl::forward(const at::Tensor& ids) {
  TORCH_CHECK(ids.dim() == 2 && ids.size(1) <= options_.positions, "GPT-2 was given ids of shape ", ids.sizes(),
              ". Pass [batch, seq], with seq at most ", options_.positions, ".");
  at::Tensor x = wte_(ids);
  x = x + wpe_(torch::arange(ids.size(1), ids.options()));
  x = torch::dropout(x, options_.dropout, is_training());
  for (const auto& block : *h_) x = block->as<Block>()->forward(x);
  return torch::linear(ln_f_(x), wte_->weight);
}

}  // namespace pipewright::models

#pragma once

#include <torch/nn.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pipewright::models {

struct Gpt2Options {
  int64_t vocabulary;
  int64_t positions;  // the longest sequence
  int64_t width;
  int64_t layers;
  int64_t heads;
  double dropout;
};

std::optional<Gpt2Options> gpt2_preset(std::string_view name);
// Smallest first.
std::vector<std::string> gpt2_preset_names();

// GPT-2, with its head tied to the token embedding. Modules have Hugging Face's names (wte, h.0.attn.c_attn, ln_f), but
// the projections are nn::Linear, so their weights are the transposes of Hugging Face's.
class Gpt2Impl : public torch::nn::Module {
 public:
  explicit Gpt2Impl(const Gpt2Options& options);

  // Token ids [batch, seq] to logits [batch, seq, vocabulary].
  at::Tensor forward(const at::Tensor& ids);

  const Gpt2Options& options() const { return options_; }

 private:
  void initialize();

  Gpt2Options options_;
  torch::nn::Embedding wte_;
  torch::nn::Embedding wpe_;
  torch::nn::ModuleList h_;
  torch::nn::LayerNorm ln_f_;
};
TORCH_MODULE(Gpt2);

}  // namespace pipewright::models

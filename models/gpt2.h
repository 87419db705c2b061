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
  int64_t positions;  // No sequence may be longer than this.
  int64_t width;
  int64_t layers;
  int64_t heads;
  double dropout;

  bool operator==(const Gpt2Options&) const = default;
};

std::optional<Gpt2Options> gpt2_preset(std::string_view name);
// Returns the names, with the smallest model first.
std::vector<std::string> gpt2_preset_names();

// The model is GPT-2, with its head tied to the token embedding. Its parameters have the names and shapes of Hugging
// Face's GPT2Model (wte.weight, h.0.attn.c_attn.weight), so either loads the other's weights.
class Gpt2Impl : public torch::nn::Module {
 public:
  explicit Gpt2Impl(const Gpt2Options& options);

  // Maps token ids [batch, seq] to logits [batch, seq, vocabulary].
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

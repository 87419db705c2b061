#pragma once

#include <torch/nn.h>

#include <cstdint>
#include <utility>

namespace pipewright::models {

struct LstmOptions {
  int64_t vocabulary;
  int64_t width;
  int64_t layers;
  double dropout;
};

// Each tensor is [layers, batch, width]. An undefined tensor stands for zeros.
struct LstmState {
  at::Tensor hidden;
  at::Tensor cell;
};

// This language model carries its state from one batch to the next. Its modules are embedding, layers.N and head.
class LstmLanguageModelImpl : public torch::nn::Module {
 public:
  explicit LstmLanguageModelImpl(const LstmOptions& options);

  // Maps token ids [seq, batch] to logits [seq, batch, vocabulary], and also returns the state after the last token.
  std::pair<at::Tensor, LstmState> forward(const at::Tensor& ids, const LstmState& state);

 private:
  LstmOptions options_;
  torch::nn::Embedding embedding_;
  torch::nn::ModuleList layers_;
  torch::nn::Linear head_;
};
TORCH_MODULE(LstmLanguageModel);

}  // namespace pipewright::models

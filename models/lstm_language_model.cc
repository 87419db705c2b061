#include "models/lstm_language_model.h"

#include <tuple>
#include <vector>

namespace pipewright::models {

namespace nn = torch::nn;

LstmLanguageModelImpl::LstmLanguageModelImpl(const LstmOptions& options)
    : options_(options),
      embedding_(register_module("embedding", nn::Embedding(options.vocabulary, options.width))),
      layers_(register_module("layers", nn::ModuleList())),
      head_(register_module("head", nn::Linear(options.width, options.vocabulary))) {
  for (int64_t i = 0; i < options.layers; ++i) layers_->push_back(nn::LSTM(options.width, options.width));
}

std::pair<at::Tensor, LstmState> LstmLanguageModelImpl::forward(const at::Tensor& ids, const LstmState& state) {
  const auto drop = [&](const at::Tensor& x) { return torch::dropout(x, options_.dropout, is_training()); };
  const auto initial = [&](const at::Tensor& carried, int64_t layer) {
    return carried.defined()
               ? carried.narrow(0, layer, 1)
               : torch::zeros({1, ids.size(1), options_.width}, ids.options().dtype(head_->weight.dtype()));
  };

  std::vector<at::Tensor> hidden(options_.layers);
  std::vector<at::Tensor> cell(options_.layers);
  at::Tensor x = embedding_(ids);
  for (int64_t i = 0; i < options_.layers; ++i) {
    std::tuple carried{initial(state.hidden, i), initial(state.cell, i)};
    std::tie(x, carried) = layers_->at<nn::LSTMImpl>(i).forward(drop(x), carried);
    std::tie(hidden[i], cell[i]) = carried;
  }
  return {head_(drop(x)), LstmState{torch::cat(hidden), torch::cat(cell)}};
}

}  // namespace pipewright::models

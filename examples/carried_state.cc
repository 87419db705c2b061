// An LSTM that reads a long text window by window. Its state leaves each step as an output, and comes back in the next
// batch, where it is cut into microbatches with the rows that it belongs to.
//
//   pipewright launch -n 2 -- example_carried_state
#include <pipewright/pipewright.h>
#include <torch/torch.h>

#include <iostream>

#include "models/lstm_language_model.h"
#include "models/token_loss.h"

namespace models = pipewright::models;

struct Window {
  at::Tensor ids, labels;   // [seq, batch]
  models::LstmState state;  // [layers, batch, width]; undefined at first

  Window slice(const pw::Slice& s) const { return {s(ids, 1), s(labels, 1), {s(state.hidden, 1), s(state.cell, 1)}}; }
};

int main() {
  const pw::World world = pw::World::join();
  torch::manual_seed(0);
  models::LstmLanguageModel net(models::LstmOptions{.vocabulary = 20, .width = 32, .layers = 2, .dropout = 0.1});
  torch::optim::Adam optimizer(net->parameters(), 0.03);
  pw::DistributedModel model(world, net.ptr(), pw::parse_config("microbatches=4"));

  // Eight streams that count, each from its own start.
  const at::Tensor text = (torch::arange(401).unsqueeze(1) + torch::arange(8)) % 20;
  Window window;
  for (int64_t step = 1; step <= 40; ++step) {
    window.ids = text.narrow(0, 10 * (step - 1), 10);
    window.labels = text.narrow(0, 10 * (step - 1) + 1, 10);
    const pw::StepResult result = model.train_step(window, [&](const Window& w) {
      const auto [logits, state] = net->forward(w.ids, w.state);
      return pw::StepOutput{.loss = models::token_loss(logits, w.labels),
                            .tensors = {{"hidden", state.hidden}, {"cell", state.cell}}};
    });
    model.update(optimizer);
    window.state = {result.concat("hidden", 1), result.concat("cell", 1)};
    if (world.rank() == 0 && step % 10 == 0) std::cout << "step " << step << ": loss " << result.loss() << '\n';
  }
}

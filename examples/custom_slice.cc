// A batch of packed sentences, which no axis can cut: its `slice` hook picks whole sentences.
//
//   pipewright launch -n 2 -- example_custom_slice
#include <pipewright/pipewright.h>
#include <torch/torch.h>

#include <iostream>

struct Sentences {
  at::Tensor words;   // [all words]
  at::Tensor starts;  // [sentences + 1]: where each begins in `words`
  at::Tensor labels;  // [sentences]
  double smoothing;   // the same for every microbatch

  Sentences slice(const pw::Slice& s) const {
    const auto [begin, end] = s.range(labels.size(0));
    const at::Tensor mine = starts.slice(0, begin, end + 1);
    return {words.slice(0, mine[0].item<int64_t>(), mine[-1].item<int64_t>()), mine - mine[0], s(labels), smoothing};
  }
};

// A sentence's label is whether its words are odd.
Sentences make_batch() {
  const at::Tensor lengths = torch::randint(1, 9, {32}, torch::kLong);
  const at::Tensor labels = torch::randint(2, {32}, torch::kLong);
  const at::Tensor parity = labels.repeat_interleave(lengths);
  return {2 * torch::randint_like(parity, 50) + parity, torch::constant_pad_nd(lengths.cumsum(0), {1, 0}), labels,
          0.01};
}

int main() {
  const pw::World world = pw::World::join();
  auto net = std::make_shared<torch::nn::Module>();
  auto bag = net->register_module(
      "bag", torch::nn::EmbeddingBag(torch::nn::EmbeddingBagOptions(100, 16).include_last_offset(true)));
  auto head = net->register_module("head", torch::nn::Linear(16, 2));
  torch::optim::Adam optimizer(net->parameters(), 0.05);
  pw::DistributedModel model(world, net, pw::parse_config("microbatches=4"));

  torch::manual_seed(model.replica());
  for (int step = 1; step <= 40; ++step) {
    const pw::StepResult result = model.train_step(make_batch(), [&](const Sentences& b) {
      namespace functional = torch::nn::functional;
      return functional::cross_entropy(head->forward(bag->forward(b.words, b.starts)), b.labels,
                                       functional::CrossEntropyFuncOptions().label_smoothing(b.smoothing));
    });
    model.update(optimizer);
    if (world.rank() == 0 && step % 10 == 0) std::cout << "step " << step << ": loss " << result.loss() << '\n';
  }
}

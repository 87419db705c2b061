#include <pipewright/pipewright.h>
#include <torch/torch.h>

#include <iostream>

int main() {
  pw::World world = pw::World::join();
  torch::nn::Sequential net(torch::nn::Linear(16, 64), torch::nn::ReLU(), torch::nn::Linear(64, 64), torch::nn::ReLU(),
                            torch::nn::Linear(64, 1));
  torch::optim::AdamW optimizer(net->parameters(), 1e-2);
  pw::DistributedModel model(world, net.ptr(), pw::parse_config("microbatches=8"));

  torch::manual_seed(model.replica());  // the ranks of one pipeline need the same batches
  for (int step = 1; step <= 100; ++step) {
    const at::Tensor x = torch::randn({64, 16});
    const torch::data::Example<> batch{x, x.sum(1, true)};
    const pw::StepResult result =
        model.train_step(batch, [&](const auto& b) { return torch::mse_loss(net->forward(b.data), b.target); });
    model.update(optimizer);
    if (world.rank() == 0 && step % 25 == 0) std::cout << "step " << step << ": loss " << result.loss() << '\n';
  }
}

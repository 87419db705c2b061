#include "cli/training.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numbers>
#include <random>

#include "cli/progress.h"
#include "models/token_loss.h"
#include "pipewright/pipewright.h"

namespace pipewright::cli {
namespace {

using Batch = torch::data::Example<>;

constexpr double kMaxGradientNorm = 1.0;

// Sequences from random places, with the ids that follow as their targets. Every rank draws all the places and reads
// its own replica's, so that the layout does not change what is learnt.
Batch draw_batch(const Training& training, TokenFile& data, const Slice& replica, std::mt19937_64& random) {
  const int64_t length = training.sequence_length;
  std::vector<int64_t> starts(training.batch_size);
  for (int64_t& start : starts) start = static_cast<int64_t>(random() % (data.size() - length));
  starts = replica.rows(starts);

  const at::Tensor ids = at::empty({std::ssize(starts), length + 1}, at::kLong);
  for (int64_t row = 0; row < std::ssize(starts); ++row) {
    data.read(starts[row], {ids[row].data_ptr<int64_t>(), static_cast<size_t>(length + 1)});
  }
  return {ids.narrow(1, 0, length), ids.narrow(1, 1, length)};
}

// Rises over the first twentieth of the steps, then falls along a cosine to a tenth of the peak.
double learning_rate(const Training& training, int64_t step) {
  const double elapsed = static_cast<double>(step) / static_cast<double>(training.steps);
  const double warmth = std::min(1.0, 20 * (elapsed + 1 / static_cast<double>(training.steps)));
  return training.learning_rate * warmth * (0.55 + 0.45 * std::cos(std::numbers::pi * elapsed));
}

}  // namespace

void train(const Training& training, TokenFile& data) {
  const World world = World::join();
  torch::manual_seed(training.seed);
  models::Gpt2 net(training.model);
  torch::optim::AdamW optimizer(net->parameters(), torch::optim::AdamWOptions().betas({0.9, 0.95}));
  DistributedModel model(world, net.ptr(), training.config);

  std::mt19937_64 random(training.seed);
  Progress progress(std::cout, isatty(STDOUT_FILENO), training.steps, training.batch_size * training.sequence_length);
  for (int64_t step = 0; step < training.steps; ++step) {
    const Batch batch = draw_batch(training, data, model.replica_slice(), random);
    const double loss =
        model.train_step(batch, [&](const Batch& b) { return models::token_loss(net(b.data), b.target); }).loss();
    if (!std::isfinite(loss))
      throw Error(absl::StrCat("the loss is ", loss, " at step ", step + 1, ". Lower --learning-rate."));
    model.clip_grad_norm(kMaxGradientNorm);
    for (auto& group : optimizer.param_groups()) group.options().set_lr(learning_rate(training, step));
    model.update(optimizer);

    if (world.rank() != 0) continue;
    if (step == 0) std::cout << absl::StripTrailingAsciiWhitespace(model.plan().to_string()) << "\n\n";
    progress.record(loss, absl::Now());
  }
}

}  // namespace pipewright::cli

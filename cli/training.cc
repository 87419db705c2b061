#include "cli/training.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numbers>
#include <random>

#include "cli/gpt2_folder.h"
#include "cli/progress.h"
#include "models/token_loss.h"
#include "pipewright/pipewright.h"

namespace pipewright::cli {
namespace {

using Batch = torch::data::Example<>;

constexpr double kMaxGradientNorm = 1.0;

// Returns the sequences that begin at `starts`, with the ids that follow as their targets.
Batch read_batch(TokenFile& data, const std::vector<int64_t>& starts, int64_t length) {
  const at::Tensor ids = at::empty({std::ssize(starts), length + 1}, at::kLong);
  for (int64_t row = 0; row < std::ssize(starts); ++row) {
    data.read(starts[row], {ids[row].data_ptr<int64_t>(), static_cast<size_t>(length + 1)});
  }
  return {ids.narrow(1, 0, length), ids.narrow(1, 1, length)};
}

// The rate rises linearly during the warm-up, and falls along a cosine to a tenth of the peak.
double learning_rate(const Training& training, int64_t step) {
  const double elapsed = static_cast<double>(step) / static_cast<double>(training.steps);
  const double warmth =
      step < training.warmup_steps ? static_cast<double>(step + 1) / static_cast<double>(training.warmup_steps) : 1;
  return training.learning_rate * warmth * (0.55 + 0.45 * std::cos(std::numbers::pi * elapsed));
}

models::Gpt2 build(const Training& training) {
  torch::manual_seed(training.seed);
  return deferred([&] { return models::Gpt2(training.model); });
}

class Run {
 public:
  explicit Run(Training training)
      : training_(std::move(training)),
        net_(build(training_)),
        optimizer_(net_->parameters(), torch::optim::AdamWOptions().betas({0.9, 0.95})),
        model_(world_, net_.ptr(), training_.config),
        out_(world_.rank() == 0 ? std::cout.rdbuf() : nullptr) {}

  void train() {
    const int64_t first = restore();
    Progress progress(out_, isatty(STDOUT_FILENO), first, training_.steps,
                      training_.batches_in_step * training_.batch_size * training_.sequence_length);
    for (int64_t step = first; step < training_.steps;) {
      const auto [loss, stop] = take_step(step);
      if (step++ == first) out_ << absl::StripTrailingAsciiWhitespace(model_.plan().to_string()) << "\n\n";
      const auto due = [&](int64_t every) { return step % every == 0 || step == training_.steps; };
      if (!training_.checkpoint_dir.empty() && (stop || due(training_.checkpoint_every))) {
        const bool goes_on = !stop && step < training_.steps;
        model_.save_checkpoint(
            training_.checkpoint_dir, {optimizer_},
            {.user_data = absl::StrCat(step), .background = goes_on && training_.checkpoint_in_background});
      }
      if (stop && step < training_.steps) {
        return progress.say(absl::StrCat("stopped by a signal after step ", step,
                                         training_.checkpoint_dir.empty() ? "" : "; the same command resumes"));
      }
      if (training_.held_out && due(training_.eval_every))
        progress.say(absl::StrFormat("held-out loss %.4f after step %d", evaluate(), step));
      progress.record(loss, absl::Now());
    }
    if (!training_.output.empty()) save_weights();
  }

 private:
  auto loss_function() {
    return [this](const Batch& batch) { return models::token_loss(net_(batch.data), batch.target); };
  }

  // Resumes from a checkpoint, or else loads any initial weights. Returns the number of steps that are done.
  int64_t restore() {
    const std::optional<Resumed> resumed =
        training_.checkpoint_dir.empty() ? std::nullopt : model_.resume(training_.checkpoint_dir, {optimizer_});
    if (!resumed) {
      if (!training_.weights.empty()) model_.load_weights(training_.weights, {.rename = gpt2_name});
      return 0;
    }
    int64_t done = 0;
    if (resumed->user_data.empty() || !absl::SimpleAtoi(resumed->user_data.front(), &done) || done < 0) {
      throw Error(absl::StrCat(training_.checkpoint_dir.string(),
                               " holds another program's checkpoints. Name another --checkpoint-dir."));
    }
    out_ << "resumed after step " << done << (done < training_.steps ? "" : "; raise --steps to train on") << '\n'
         << std::flush;
    return done;
  }

  // Returns the loss, and whether a stop was requested. The sequences are chosen by the seed and the step alone, so
  // neither the layout nor a restart changes what is learnt.
  std::pair<double, bool> take_step(int64_t step) {
    std::seed_seq seeds{training_.seed, training_.seed >> 32, static_cast<uint64_t>(step)};
    std::mt19937_64 random(seeds);
    const int64_t length = training_.sequence_length;
    double loss = 0;
    bool stop = false;
    for (int64_t left = training_.batches_in_step; left > 0; --left) {
      std::vector<int64_t> starts(training_.batch_size);
      for (int64_t& start : starts) start = static_cast<int64_t>(random() % (training_.data.size() - length));
      const StepResult result =
          model_.train_step(read_batch(training_.data, model_.replica_slice().rows(starts), length), loss_function(),
                            {.accumulate = left > 1});
      loss += result.loss() / static_cast<double>(training_.batches_in_step);
      stop = result.stop_requested();
    }
    if (!std::isfinite(loss))
      throw Error(absl::StrCat("the loss is ", loss, " at step ", step + 1, ". Lower --learning-rate."));
    model_.clip_grad_norm(kMaxGradientNorm);
    for (auto& group : optimizer_.param_groups()) group.options().set_lr(learning_rate(training_, step));
    model_.update(optimizer_);
    return {loss, stop};
  }

  // Returns the mean loss over the whole held-out file, which is cut into sequences.
  double evaluate() {
    TokenFile& data = training_.held_out.value();
    const int64_t length = training_.sequence_length;
    double sum = 0;
    double weight = 0;
    net_->eval();
    for (int64_t next = 0; next + length < data.size();) {
      std::vector<int64_t> starts;
      for (; next + length < data.size() && std::ssize(starts) < training_.batch_size; next += length)
        starts.push_back(next);
      const StepResult result =
          model_.eval_step(read_batch(data, model_.replica_slice().rows(starts), length), loss_function());
      sum += result.loss() * result.weight();
      weight += result.weight();
    }
    net_->train();
    return sum / weight;
  }

  void save_weights() {
    const std::filesystem::path& output = training_.output;
    const bool is_folder = output.extension() != ".safetensors";
    model_.save_weights(is_folder ? output / "model.safetensors" : output);
    if (is_folder && world_.rank() == 0)
      write_gpt2_config(output, training_.model, training_.weights, training_.data.holds_bytes());
  }

  World world_ = World::join();
  Training training_;
  models::Gpt2 net_;
  torch::optim::AdamW optimizer_;
  DistributedModel model_;
  std::ostream out_;  // Output is discarded on every rank but 0.
};

}  // namespace

void train(Training training) { Run(std::move(training)).train(); }

}  // namespace pipewright::cli

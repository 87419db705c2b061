// The oracle: the same model twice, once spread over the job and once whole, in plain LibTorch, on the whole batch.
#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "pipewright/pipewright.h"

namespace pipewright::testing {

using Batch = NamedTensors;

struct Subject {
  std::shared_ptr<torch::nn::Module> module;
  std::function<at::Tensor(const Batch&)> loss;
};

class Twins {
 public:
  // `make` is called twice, with the same seed.
  Twins(const std::function<Subject()>& make, const std::string& config);

  // Each replica takes its rows of `batch`. Compares the loss and every gradient.
  void expect_same_step(const Batch& batch);
  // Runs backward() on the plain model, and compares its loss and gradients with those of a step that was just made.
  void expect_as_plain(const at::Tensor& plain_loss, double loss);
  void expect_same_gradients();
  void expect_same_state();
  // Steps both with SGD, whose weight decay tells a gradient of zero from none, and compares the weights.
  void expect_same_update();

  Subject plain;
  Subject spread;
  DistributedModel model;
};

// Empty if both have the same names, with contents that are equal up to rounding in double precision.
std::string difference(const NamedTensors& actual, const NamedTensors& expected, double tolerance = 1e-9);
NamedTensors gradients_of(const torch::nn::Module& module);
NamedTensors state_of(const torch::nn::Module& module);

// A config for each way to use this job's ranks with up to 4 partitions and 2 replicas, with `more` appended.
std::vector<std::string> layouts(const std::string& more);
// All ranks as one pipeline.
std::string pipeline(const std::string& more);
// Settings for every schedule, with and without recomputation; the looped and the V-shaped one if `virtual_stages` > 1.
std::vector<std::string> schedules(int virtual_stages = 1);

// The message of the Error that `call` throws.
std::string error_of(const std::function<void()>& call);

// Collects LibTorch's warnings, and so Pipewright's, while it lives.
class Warnings final : public c10::WarningHandler {
 public:
  // How many of those on rank 0 contain `text`. Collective.
  int count(const std::string& text) const;
  // The first of this rank's that contains `text`.
  std::string first(const std::string& text) const;

 private:
  void process(const c10::Warning& warning) override { messages_.push_back(warning.msg()); }

  std::vector<std::string> messages_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace pipewright::testing

#pragma once

#include <torch/nn/module.h>
#include <nlohmann/json.hpp>

#include <functional>
#include <memory>
#include <vector>

namespace pipewright::bench {

// A model with the batch that it is trained on. task.py builds the same weights and the same batch for the peers.
struct Task {
  using Batch = std::vector<at::Tensor>;

  std::shared_ptr<torch::nn::Module> module;
  Batch batch;
  std::function<at::Tensor(const Batch&)> loss;
};

// From an entry of workloads.toml.
Task make_task(const nlohmann::json& workload);

}  // namespace pipewright::bench

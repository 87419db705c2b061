#include "tests/engine/twins.h"

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

namespace pipewright::testing {
namespace {

Subject seeded(const std::function<Subject()>& make) {
  torch::manual_seed(7);
  return make();
}

}  // namespace

Twins::Twins(const std::function<Subject()>& make, const std::string& config)
    : plain(seeded(make)), spread(seeded(make)), model(World::join(), spread.module, parse_config(config)) {}

void Twins::expect_same_step(const Batch& batch) {
  const StepResult result = model.train_step(slice_batch(batch, model.replica_slice()), spread.loss);
  expect_as_plain(plain.loss(slice_batch(batch, Slice(0, 1))), result.loss());
}

void Twins::expect_as_plain(const at::Tensor& plain_loss, double loss) {
  plain_loss.backward();
  EXPECT_NEAR(loss, plain_loss.item<double>(), 1e-9);
  expect_same_gradients();
}

void Twins::expect_same_gradients() {
  EXPECT_EQ(difference(model.gather_gradients(), gradients_of(*plain.module)), "");
}

void Twins::expect_same_state() { EXPECT_EQ(difference(model.gather_state(), state_of(*plain.module)), ""); }

void Twins::expect_same_update() {
  const auto options = torch::optim::SGDOptions(0.1).weight_decay(0.1);
  torch::optim::SGD ours(spread.module->parameters(), options);
  torch::optim::SGD theirs(plain.module->parameters(), options);
  EXPECT_TRUE(model.update(ours));
  theirs.step();
  theirs.zero_grad();
  expect_same_state();
}

std::string difference(const NamedTensors& actual, const NamedTensors& expected, double tolerance) {
  for (const auto& [name, tensor] : actual) {
    if (!expected.contains(name)) return absl::StrCat(name, " should not be there");
  }
  for (const auto& [name, tensor] : expected) {
    if (!actual.contains(name)) return absl::StrCat(name, " is missing");
    const at::Tensor& found = actual.at(name);
    if (found.sizes() != tensor.sizes() || found.dtype() != tensor.dtype())
      return absl::StrCat(name, " has another type");
    if (at::allclose(found, tensor, tolerance, tolerance)) continue;
    return absl::StrCat(
        name, " is off by ",
        found.numel() == 1 ? absl::StrCat(found.item<double>(), " - ", tensor.item<double>(), " = ") : "",
        (found.to(at::kDouble) - tensor.to(at::kDouble)).abs().max().item<double>());
  }
  return "";
}

NamedTensors gradients_of(const torch::nn::Module& module) {
  NamedTensors gradients;
  for (const auto& item : module.named_parameters()) {
    if (item.value().grad().defined()) gradients[item.key()] = item.value().grad().to_dense();
  }
  return gradients;
}

NamedTensors state_of(const torch::nn::Module& module) {
  NamedTensors state;
  for (const auto& item : module.named_parameters()) state[item.key()] = item.value().detach();
  for (const auto& item : module.named_buffers()) state[item.key()] = item.value();
  return state;
}

std::vector<std::string> layouts(const std::string& more) {
  const int ranks = World::join().size();
  std::vector<std::string> configs;
  if (ranks <= 4) configs.push_back(pipeline(more));
  if (ranks % 2 == 0) configs.push_back(absl::StrCat("ddp=true,partitions=", ranks / 2, ",", more));
  return configs;
}

std::string pipeline(const std::string& more) { return absl::StrCat("partitions=", World::join().size(), ",", more); }

std::vector<std::string> schedules(int virtual_stages) {
  std::vector<std::string> all;
  for (const char* recompute : {"", ",recompute=always"}) {
    for (const char* pipeline : {"simple", "interleaved", "zero_bubble", "auto"})
      all.push_back(absl::StrCat("pipeline=", pipeline, recompute));
    for (const char* pipeline : {"interleaved", "zero_bubble"}) {
      if (virtual_stages > 1)
        all.push_back(absl::StrCat("pipeline=", pipeline, ",virtual_stages=", virtual_stages, recompute));
    }
  }
  return all;
}

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::string Warnings::first(const std::string& text) const {
  const auto found =
      std::ranges::find_if(messages_, [&](const std::string& message) { return absl::StrContains(message, text); });
  return found == messages_.end() ? "" : *found;
}

int Warnings::count(const std::string& text) const {
  const auto mine =
      std::ranges::count_if(messages_, [&](const std::string& message) { return absl::StrContains(message, text); });
  return std::stoi(World::join().all_gather(absl::StrCat(mine)).front());
}

}  // namespace pipewright::testing

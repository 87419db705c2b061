// bf16 and fp16, against plain LibTorch under autocast.
#include <absl/strings/str_cat.h>

#include "models/gpt2.h"
#include "models/token_loss.h"
#include "tensors/modes.h"
#include "tests/engine/gpu_fixture.h"
#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

class Precision : public InFloat {};

// The oracle runs where the stages do, because each device has an autocast of its own.
at::Tensor autocast_loss(const Subject& subject, Batch batch, at::ScalarType dtype) {
  const at::Device device = test_device();
  subject.module->to(device);
  for (auto& [name, tensor] : batch) tensor = tensor.to(device);
  const AutocastGuard autocast(device.type(), dtype);
  return subject.loss(batch);
}

TEST_F(Precision, ComputesInHalfAndKeepsWeightsAndGradientsInFloat) {
  for (const auto& [setting, dtype] : {std::pair("bf16=true", at::kBFloat16), std::pair("fp16=true", at::kHalf)}) {
    for (const std::string& config : layouts(absl::StrCat("microbatches=2,", setting))) {
      SCOPED_TRACE(config);
      Twins twins(
          [&]() -> Subject {
            models::Gpt2 net(models::Gpt2Options{37, 8, 16, 2, 2, 0});
            return {net.ptr(), [=](const Batch& b) mutable {
                      const at::Tensor logits = net(b.at("ids"));
                      EXPECT_EQ(logits.scalar_type(), dtype);
                      return models::token_loss(logits, b.at("ids").flip(1));
                    }};
          },
          config);
      const Batch batch{{"ids", at::arange(64, at::kLong).view({8, 8}) % 37}};
      const double loss =
          twins.model.train_step(slice_batch(batch, twins.model.replica_slice()), twins.spread.loss).loss();
      const at::Tensor expected = autocast_loss(twins.plain, batch, dtype);
      expected.backward();
      EXPECT_NEAR(loss, expected.item<double>(), 5e-3);
      const NamedTensors gradients = twins.model.gather_gradients();
      for (const auto& [name, gradient] : gradients_of(*twins.plain.module)) {
        EXPECT_EQ(gradients.at(name).scalar_type(), at::kFloat);
        EXPECT_LT(((gradients.at(name) - gradient.cpu()).norm() / gradient.cpu().norm()).item<double>(), 0.03) << name;
      }
    }
  }
}

TEST_F(Precision, TheLossScaleSavesGradientsThatHalfWouldLose) {
  Twins twins(toy([](Toy& net, const Batch& b) { return toy_loss(net, b) * 1e-7; }),
              pipeline("microbatches=2,fp16=true"));
  twins.model.train_step(toy_batch(8), twins.spread.loss);
  twins.plain.loss(toy_batch(8)).backward();
  const at::Tensor expected = gradients_of(*twins.plain.module).at("l0.weight");
  EXPECT_LT(((twins.model.gather_gradients().at("l0.weight") - expected).norm() / expected.norm()).item<double>(),
            0.02);
}

TEST_F(Precision, ALossInHalfOverflowsTheFirstScaleAndThenTrains) {
  Twins twins(toy([](Toy& net, const Batch& b) { return (net.through(0, 4, b.at("x")) * 0.01).mean(); }),
              pipeline("microbatches=1,fp16=true"));
  torch::optim::SGD optimizer(twins.spread.module->parameters(), 1e-3);
  for (const bool is_finite : {false, true}) {
    twins.model.train_step(toy_batch(8), [&](const Batch& b) { return twins.spread.loss(b).to(at::kHalf); });
    EXPECT_EQ(twins.model.update(optimizer), is_finite);
  }
}

TEST_F(Precision, AnOverflowOnOneRankSkipsTheUpdateOnAllAndTheScaleIsSaved) {
  // Only l0's gradient overflows, and only for the last row: the later layers see it through a detach.
  const auto loss = [](Toy& net, const Batch& b) {
    const at::Tensor first = net.layer(0, b.at("x")).to(at::kFloat);
    return (first * b.at("boost")).mean() + net.through(1, 4, first.detach()).to(at::kFloat).mean();
  };
  Batch batch = toy_batch(8);
  batch["x"].clamp_(-1, 1);
  batch["boost"] = at::ones({8, 1}).index_fill(0, at::tensor(7, at::kLong), 400);
  for (const std::string& config : layouts("microbatches=2,fp16=true")) {
    SCOPED_TRACE(config);
    const SharedFolder folder;
    const auto updates = [&](Twins& twins) {
      torch::optim::SGD optimizer(twins.spread.module->parameters(), 1e-3);
      twins.model.train_step(slice_batch(batch, twins.model.replica_slice()), twins.spread.loss);
      twins.model.clip_grad_norm(1);
      return twins.model.update(optimizer);
    };
    Twins twins(toy(loss), config);
    // 65536 × 400 / 48 fits into fp16 after four halvings.
    for (int step = 0; step < 4; ++step) EXPECT_FALSE(updates(twins));
    twins.expect_same_state();
    twins.model.save_checkpoint(folder / "run", {});
    Twins resumed(toy(loss), config);
    resumed.model.resume(folder / "run", {});
    EXPECT_TRUE(updates(resumed));
    EXPECT_NE(difference(resumed.model.gather_state(), state_of(*resumed.plain.module)), "");
  }
}

}  // namespace
}  // namespace pipewright::testing

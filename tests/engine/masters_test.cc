// Models whose weights come in 16 bits.
#include <absl/strings/str_cat.h>

#include "checkpoint/weight_files.h"
#include "tests/engine/gpu_fixture.h"
#include "tests/engine/shared_folder.h"

namespace pipewright::testing {
namespace {

class Masters : public InFloat {};

// l0 is frozen.
Subject small_toy() {
  Subject subject = toy([](Toy& net, const Batch& b) {
    EXPECT_EQ(net.layers[1]->weight.scalar_type(), at::kBFloat16);
    return at::cross_entropy_loss(net.through(0, 4, b.at("x").to(at::kBFloat16)).to(at::kFloat), b.at("y"));
  })();
  subject.module->to(at::kBFloat16);
  for (const at::Tensor& parameter : subject.module->as<Toy>()->layers[0]->parameters())
    parameter.requires_grad_(false);
  return subject;
}

void train(Twins& twins, torch::optim::Optimizer& optimizer, int steps) {
  for (int step = 0; step < steps; ++step) {
    twins.model.train_step(slice_batch(toy_batch(8), twins.model.replica_slice()), twins.spread.loss);
    twins.model.update(optimizer);
  }
}

TEST_F(Masters, TakeUpdatesThatSixteenBitsWouldLose) {
  for (const std::string& config : layouts("microbatches=2,bf16=true,shard_optimizer_state=true")) {
    SCOPED_TRACE(config);
    const Warnings warnings;
    Twins twins(small_toy, config);
    // Its state is made now, in bf16. The first step moves every weight by the rate.
    torch::optim::Adagrad optimizer(twins.spread.module->parameters(), 1e-5);
    train(twins, optimizer, 1);
    const NamedTensors state = twins.model.gather_state();
    EXPECT_EQ(state.at("l0.weight").scalar_type(), at::kBFloat16);
    const at::Tensor change = state.at("l2.weight") - state_of(*twins.plain.module).at("l2.weight");
    EXPECT_TRUE(change.abs().allclose(at::full_like(change, 1e-5), 0.01)) << change;
    EXPECT_EQ(warnings.count("16 bits"), 0);
  }
}

TEST_F(Masters, AreInCheckpointsAndNotInWeightFiles) {
  const SharedFolder folder;
  Twins first(small_toy, pipeline("microbatches=2,bf16=true"));
  torch::optim::AdamW optimizer(first.spread.module->parameters(), 1e-4);
  train(first, optimizer, 2);
  first.model.save_checkpoint(folder / "run", {optimizer});
  first.model.save_weights(folder / "weights.safetensors");
  const NamedTensors state = first.model.gather_state();
  for (const auto& [name, stored] : open_weights(folder / "weights.safetensors"))
    EXPECT_TRUE(stored.type().dtype == at::kBFloat16 &&
                stored.read(stored.type()).equal(state.at(name).to(at::kBFloat16)))
        << name;
  train(first, optimizer, 2);

  for (const std::string& config : {pipeline("microbatches=2,bf16=true"), one_layer_each("microbatches=2,bf16=true")}) {
    Twins second(small_toy, config);
    torch::optim::AdamW resumed(second.spread.module->parameters(), 1e-4);
    const at::Tensor& frozen_for_now = second.spread.module->as<Toy>()->layers[1]->weight.requires_grad_(false);
    second.model.resume(folder / "run", {resumed});
    frozen_for_now.requires_grad_(true);
    train(second, resumed, 2);
    EXPECT_EQ(difference(second.model.gather_state(), first.model.gather_state(), 0), "");
  }
}

TEST_F(Masters, TheCopyFollowsAWeightThatTheProgramChangesByAnyMeans) {
  Twins twins(toy(toy_loss), one_layer_each("microbatches=2,bf16=true"));
  const auto loss = [&] { return twins.model.eval_step(toy_batch(8), twins.spread.loss).loss(); };
  const double first = loss();
  for (const auto& [name, weight] : twins.model.local_parameters()) weight.data().mul_(2);
  EXPECT_NE(loss(), first);
  for (const auto& [name, weight] : twins.model.local_parameters()) weight.set_data(weight.detach() / 2);
  EXPECT_EQ(loss(), first);
}

TEST_F(Masters, WithoutThemGradientsAreStillSummedInFloatAndThereIsAWarning) {
  const Batch batch = toy_batch(256);
  std::vector<double> errors;
  for (const int microbatches : {8, 256}) {
    const Warnings warnings;
    Twins twins(small_toy, pipeline(absl::StrCat("microbatches=", microbatches)));
    twins.model.train_step(batch, twins.spread.loss);
    EXPECT_EQ(warnings.count("'l1.weight' is trained in 16 bits"), 1);

    twins.plain.module->to(at::kDouble);
    const at::Tensor x = batch.at("x").to(at::kBFloat16).to(at::kDouble);
    toy_loss(*twins.plain.module->as<Toy>(), {{"x", x}, {"y", batch.at("y")}}).backward();
    const at::Tensor expected = gradients_of(*twins.plain.module).at("l2.weight");
    const at::Tensor found = twins.model.gather_gradients().at("l2.weight");
    EXPECT_EQ(found.scalar_type(), at::kBFloat16);
    errors.push_back(((found - expected).norm() / expected.norm()).item<double>());
  }
  EXPECT_LT(errors[1], 1.25 * errors[0]);
}

}  // namespace
}  // namespace pipewright::testing

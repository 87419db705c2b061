#include <absl/strings/str_cat.h>

#include "tests/engine/twins.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;
namespace nn = torch::nn;
namespace optim = torch::optim;

Subject mlp() {
  nn::Sequential net(nn::Linear(128, 128), nn::Tanh(), nn::Linear(128, 128), nn::Tanh(), nn::Linear(128, 128),
                     nn::Linear(128, 127));
  return {net.ptr(), [net](const Batch& b) mutable { return net->forward(b.at("x")).square().mean(); }};
}

Batch batch_of(int step) { return {{"x", at::randn({8, 128}, at::detail::createCPUGenerator(step))}}; }

std::string two_replicas(bool sharded) {
  return layouts(absl::StrCat("microbatches=2,shard_optimizer_state=", sharded)).back();
}

template <class Optimizer, class Options>
void expect_no_change(const Options& options) {
  Twins sharded(mlp, two_replicas(true));
  Twins whole(mlp, two_replicas(false));
  Optimizer ours(sharded.spread.module->parameters(), options);
  Optimizer unsharded(whole.spread.module->parameters(), options);
  Optimizer theirs(sharded.plain.module->parameters(), options);
  for (int step = 0; step < 4; ++step) {
    sharded.expect_same_step(batch_of(step));
    whole.model.train_step(slice_batch(batch_of(step), whole.model.replica_slice()), whole.spread.loss);
    sharded.model.update(ours);
    whole.model.update(unsharded);
    theirs.step();
    theirs.zero_grad();
  }
  sharded.expect_same_state();
  EXPECT_EQ(difference(sharded.model.gather_state(), whole.model.gather_state(), 0), "");
}

TEST(Sharding, ChangesNoBitWithAnyStockOptimizer) {
  expect_no_change<optim::AdamW>(optim::AdamWOptions(0.01).eps(1e-4).amsgrad(true));
  expect_no_change<optim::Adam>(optim::AdamOptions(0.01).eps(1e-4).weight_decay(0.1));
  expect_no_change<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).nesterov(true));
  expect_no_change<optim::RMSprop>(optim::RMSpropOptions(0.01).eps(1e-4).momentum(0.5).centered(true));
  expect_no_change<optim::Adagrad>(optim::AdagradOptions(0.01).eps(1e-4));
}

TEST(Sharding, EachReplicaKeepsItsShareOfTheState) {
  Twins twins(mlp, two_replicas(true));
  optim::AdamW optimizer(twins.spread.module->parameters());
  twins.expect_same_step(batch_of(0));
  twins.model.update(optimizer);
  double weights = 0;
  double kept = 0;
  for (const auto& [name, tensor] : twins.model.local_parameters()) weights += static_cast<double>(tensor.nbytes());
  for (const auto& [key, state] : optimizer.state()) {
    const auto& adam = static_cast<const optim::AdamWParamState&>(*state);
    kept += static_cast<double>(adam.exp_avg().storage().nbytes() + adam.exp_avg_sq().storage().nbytes());
  }
  EXPECT_NEAR(kept / (2 * weights), 1.0 / twins.model.replicas(), 0.01);
}

TEST(Sharding, AnOptimizerThatCannotBeSplitIsRefusedByName) {
  if (World::join().size() == 1) GTEST_SKIP();
  struct Lars : optim::SGD {
    using SGD::SGD;
  };
  Twins twins(mlp, two_replicas(true));
  twins.expect_same_step(batch_of(0));
  optim::LBFGS lbfgs(twins.spread.module->parameters());
  Lars lars(twins.spread.module->parameters(), 0.1);
  EXPECT_THAT(error_of([&] { twins.model.update(lbfgs); }), HasSubstr("LBFGS"));
  EXPECT_THAT(error_of([&] { twins.model.update(lars); }), HasSubstr("Lars"));
  twins.expect_same_update();
}

}  // namespace
}  // namespace pipewright::testing

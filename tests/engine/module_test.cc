// Modules that ranks build in different orders, or that change after they were wrapped.
#include <absl/strings/str_cat.h>

#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// Its layers are large enough to be deferred. "first" is also called "tied".
struct Unordered : torch::nn::Module {
  explicit Unordered(bool reversed) {
    std::vector<std::string> names{"first", "second", "tied"};
    if (reversed) std::ranges::reverse(names);
    at::Tensor tied;
    for (const std::string& name : names) {
      if (name != "second" && !tied.defined()) tied = torch::randn({100, 100}) / 10;
      register_parameter(name, name == "second" ? torch::randn({100, 100}) / 10 : tied);
      register_buffer(name + "_scale", torch::rand({name == "second" ? 1 : 100}));
    }
  }

  at::Tensor loss(at::Tensor x) {
    for (const std::string name : {"first", "second", "second", "tied"})
      x = (at::matmul(x, named_parameters()[name]) * named_buffers()[name + "_scale"]).tanh();
    return x.square().mean();
  }
};

std::shared_ptr<Unordered> unordered(bool reversed, int seed, bool defers = false) {
  torch::manual_seed(seed);
  const auto make = [&] { return std::make_shared<Unordered>(reversed); };
  return defers ? deferred(make) : make();
}

TEST(Modules, RanksMatchTensorsByNameAndTakeThoseOfRankZero) {
  const World world = World::join();
  const at::Tensor x = at::arange(800.0).view({8, 100}).sin();
  for (const std::string& config : layouts("microbatches=2")) {
    for (const bool defers : {false, true}) {
      const auto plain = unordered(false, 0);
      const auto spread = unordered(world.rank() % 2 == 1, world.rank(), defers);
      DistributedModel model(world, spread, parse_config(config));
      model.train_step(model.replica_slice()(x), [&](const at::Tensor& part) { return spread->loss(part); });
      plain->loss(x).backward();
      EXPECT_EQ(difference(model.gather_state(), state_of(*plain)), "");
      EXPECT_EQ(difference(model.gather_gradients(), gradients_of(*plain)), "");
    }
  }
}

TEST(Modules, ShardedOptimizersThatHoldTheirParametersInDifferentOrdersAgree) {
  const World world = World::join();
  const at::Tensor x = at::arange(800.0).view({8, 100}).sin();
  const auto plain = unordered(false, 0);
  const auto spread = unordered(world.rank() % 2 == 1, world.rank());
  const auto distinct = [](const Unordered& net, bool reversed) {
    std::vector parameters{net.named_parameters()["first"], net.named_parameters()["second"]};
    if (reversed) std::ranges::reverse(parameters);
    return parameters;
  };
  torch::optim::SGD ours(distinct(*spread, world.rank() % 2 == 1), 0.1);
  DistributedModel model(world, spread, parse_config("ddp=true,partitions=1,shard_optimizer_state=true"));
  model.train_step(model.replica_slice()(x), [&](const at::Tensor& part) { return spread->loss(part); });
  model.update(ours);
  plain->loss(x).backward();
  torch::optim::SGD(distinct(*plain, false), 0.1).step();
  EXPECT_EQ(difference(model.gather_state(), state_of(*plain)), "");
}

TEST(Modules, ARunThatRegistersInAnotherOrderTakesTheSavedPlanOver) {
  const SharedFolder folder;
  const auto first = unordered(false, 0);
  DistributedModel saving(World::join(), first, parse_config("microbatches=2"));
  saving.prepare(at::ones({4, 100}), [&](const at::Tensor& part) { return first->loss(part); });
  saving.save_checkpoint(folder / "run", {});

  DistributedModel resuming(World::join(), unordered(true, 1), parse_config("microbatches=2"));
  resuming.resume(folder / "run", {});
  for (const char* name : {"first", "second"})
    EXPECT_EQ(resuming.plan().partitions_of(name), saving.plan().partitions_of(name));
  EXPECT_EQ(difference(resuming.gather_state(), saving.gather_state(), 0), "");
}

TEST(Agreement, ARealDifferenceBetweenModulesIsNamed) {
  const std::pair<std::function<void(Toy&)>, const char*> changes[] = {
      {[](Toy& net) { net.register_buffer("extra", at::ones({2})); },
       "'extra' is a buffer Double[2] here, and missing"},
      {[](Toy& net) { net.count.resize_({3}); }, "'count' is a buffer Double[3] here"},
      {[](Toy& net) { net.layers[2]->bias.requires_grad_(false); }, "'l2.bias' is a frozen parameter"}};
  for (const auto& [change, message] : changes) {
    const auto net = std::make_shared<Toy>();
    if (World::join().rank() == 1) change(*net);
    EXPECT_THAT(error_of([&] { DistributedModel(World::join(), net, Config()); }),
                AllOf(HasSubstr("rank 1"), HasSubstr(message)));
  }
}

// The last layer gets two more classes, whose weights are drawn.
void add_classes(const Subject& subject, int seed) {
  torch::manual_seed(seed);
  for (const at::Tensor& parameter : dynamic_cast<Toy&>(*subject.module).layers[3]->parameters())
    parameter.set_data(at::cat({parameter.detach(), at::randn_like(parameter.narrow(0, 0, 2))}));
}

TEST(Modules, AParameterThatIsResizedBeforeTheFirstStepIsRankZeros) {
  for (const std::string& config : layouts("microbatches=2")) {
    Twins twins(toy(toy_loss), config);
    add_classes(twins.plain, 0);
    add_classes(twins.spread, World::join().rank());
    twins.expect_same_step(toy_batch(8));
    twins.expect_same_update();
  }
}

TEST(Modules, MayBeConvertedToAnotherDtypeBetweenSteps) {
  Twins twins(toy(toy_loss), "ddp=true");
  twins.spread.module->to(at::kFloat);
  Batch batch = toy_batch(8);
  batch["x"] = batch["x"].to(at::kFloat);
  twins.model.train_step(batch, twins.spread.loss);
  twins.spread.module->zero_grad();
  twins.spread.module->to(at::kDouble);
  twins.plain.module->to(at::kFloat);
  twins.plain.module->to(at::kDouble);
  twins.expect_same_step(toy_batch(8));
}

TEST(Modules, AParameterThatIsResizedAfterItIsRefusedAndTheJobGoesOn) {
  Twins twins(toy(toy_loss), "ddp=true");
  twins.expect_same_step(toy_batch(8));
  twins.expect_same_update();
  add_classes(twins.spread, 0);
  const auto names_it = AllOf(HasSubstr("'l3.weight' was Double[6, 6] and is now Double[8, 6]"), HasSubstr("before"));
  EXPECT_THAT(error_of([&] { twins.model.train_step(toy_batch(8), twins.spread.loss); }), names_it);
  torch::optim::SGD optimizer(twins.spread.module->parameters(), 0.1);
  EXPECT_THAT(error_of([&] { twins.model.update(optimizer); }), names_it);

  for (const at::Tensor& parameter : dynamic_cast<Toy&>(*twins.spread.module).layers[3]->parameters())
    parameter.set_data(parameter.detach().narrow(0, 0, kWidth).clone());
  twins.expect_same_step(toy_batch(8));
}

}  // namespace
}  // namespace pipewright::testing

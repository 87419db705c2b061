// Gradients between a step and its update: clipping, optimizers, freezing.
#include "tests/engine/optimizers.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;
using Parameters = std::vector<at::Tensor>;

struct HalvingAdam : torch::optim::Adam {
  using Adam::Adam;
  at::Tensor step(LossClosure closure = nullptr) override {
    for (at::Tensor& parameter : param_groups()[0].params()) {
      if (parameter.grad().defined()) parameter.detach().mul_(0.5);
    }
    return Adam::step(closure);
  }
};

TEST(Update, EqualsEachOptimizersOwnStep) {
  namespace optim = torch::optim;
  for (const MakeOptimizer& make : {
           optimizer_with<optim::Adam>(optim::AdamOptions(0.01).weight_decay(0.1)),
           optimizer_with<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true).betas({0.5, 0.6})),
           optimizer_with<optim::AdamW>(optim::AdamWOptions(0.01).amsgrad(true)),
           optimizer_with<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9)),
           optimizer_with<optim::Adagrad>(optim::AdagradOptions(0.1)),
           optimizer_with<optim::RMSprop>(optim::RMSpropOptions(0.01)),
           optimizer_with<HalvingAdam>(optim::AdamOptions(0.01)),
       }) {
    Twins twins(toy(toy_loss), layouts("microbatches=2").back());
    const auto ours = make(twins.spread.module->parameters());
    const auto theirs = make(twins.plain.module->parameters());
    for (int step = 0; step < 3; ++step) {
      twins.expect_same_step(toy_batch(8, step));
      twins.model.update(*ours);
      theirs->step();
      theirs->zero_grad();
      twins.expect_same_state();
      EXPECT_TRUE(twins.model.gather_gradients().empty());
    }
  }
}

TEST(Update, RefusesLbfgsByName) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  torch::optim::LBFGS optimizer(twins.spread.module->parameters());
  EXPECT_THAT(error_of([&] { twins.model.update(optimizer); }), HasSubstr("LBFGS"));
}

TEST(Clipping, StagesWithNormsThreeAndFourGiveFiveAndATiedWeightCountsOnce) {
  const auto loss = [](Toy& net, const Batch&) {
    const auto corner = [&](int layer) { return net.layers[layer]->bias[0]; };
    // l0 is used again after l3, so the last stage has a copy of it.
    const at::Tensor late = corner(0) + 0 * corner(1) + 0 * corner(2) + 4 * corner(3);
    return (late + 2 * corner(0)).reshape({1, 1}).mv(at::ones({1})).sum();
  };
  for (const std::string& config : layouts("microbatches=1")) {
    Twins twins(toy(loss), config);
    twins.expect_same_step(toy_batch(2));
    EXPECT_NEAR(twins.model.clip_grad_norm(1.0), 5, 1e-12);
    torch::nn::utils::clip_grad_norm_(twins.plain.module->parameters(), 1.0);
    twins.expect_same_gradients();
    EXPECT_NEAR(twins.model.clip_grad_norm(100), 1, 1e-5);
    twins.expect_same_gradients();
  }
}

TEST(Clipping, ByLibTorchsOwnFunctionGetsAWarningAndOtherEditsDoNot) {
  const auto warnings_after = [](const std::function<void(DistributedModel&, const Parameters&)>& edit) {
    Twins twins(toy(toy_loss), pipeline("microbatches=2"));
    const Parameters parameters = twins.spread.module->parameters();
    torch::optim::SGD optimizer(parameters, 0.01);
    const Warnings warnings;
    for (int step = 0; step < 3; ++step) {
      twins.model.train_step(toy_batch(8, step), twins.spread.loss);
      edit(twins.model, parameters);
      twins.model.update(optimizer);
    }
    return warnings.count("Call model.clip_grad_norm");
  };
  EXPECT_EQ(warnings_after([](auto& model, auto&) { model.clip_grad_norm(1e-3); }), 0);
  EXPECT_EQ(warnings_after([](auto&, auto& all) { torch::nn::utils::clip_grad_value_(all, 1e-3); }), 0);

  const World world = World::join();
  const double limit = world.rank() == world.size() - 1 ? 1e-3 : 1e9;
  EXPECT_EQ(warnings_after([&](auto&, auto& all) { torch::nn::utils::clip_grad_norm_(all, limit); }),
            world.size() > 1 ? 1 : 0);
}

struct NormalizedSgd : torch::optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure closure = nullptr) override {
    at::Tensor squares = at::zeros({});
    for (const at::Tensor& p : param_groups()[0].params()) {
      if (p.grad().defined()) squares = squares + p.grad().square().sum();
    }
    for (const at::Tensor& p : param_groups()[0].params()) {
      if (p.grad().defined()) p.grad().div_(squares.sqrt());
    }
    return SGD::step(closure);
  }
};

TEST(Optimizers, ThatLookAcrossParametersAreWarnedOf) {
  const Warnings warnings;
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  NormalizedSgd across(twins.spread.module->parameters(), 0.1);
  HalvingAdam apart(twins.spread.module->parameters());
  for (torch::optim::Optimizer* optimizer : std::vector<torch::optim::Optimizer*>{&apart, &across, &across}) {
    twins.model.train_step(toy_batch(8), twins.spread.loss);
    twins.model.update(*optimizer);
  }
  EXPECT_EQ(warnings.count("NormalizedSgd appears to update"), World::join().size() > 1 ? 1 : 0);
  EXPECT_EQ(warnings.count("HalvingAdam"), 0);
  EXPECT_EQ(warnings.count("lives on another rank"), 0);
}

TEST(Gradients, OfOtherRanksAreWarnedOfWhenTheyAreRead) {
  const Warnings warnings;
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  twins.expect_same_step(toy_batch(8));
  EXPECT_EQ(warnings.count("lives on another rank"), 0);
  gradients_of(*twins.spread.module);
  EXPECT_EQ(warnings.count("lives on another rank"), World::join().size() > 1 ? 1 : 0);
}

TEST(Gradients, AddUpOverStepsWithoutAnUpdate) {
  for (const std::string& config : layouts("microbatches=2")) {
    Twins twins(toy(toy_loss), config);
    twins.expect_same_step(toy_batch(8, 0));
    twins.expect_same_step(toy_batch(6, 1));
    twins.expect_same_update();
  }
}

TEST(Gradients, OfABranchThatNoMicrobatchTakesStayUndefined) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    at::Tensor h = net.through(0, 3, b.at("x"));
    h = b.at("y").min().item<int64_t>() < 0 ? net.layer(3, h) : h + net.layers[3]->bias;
    return at::cross_entropy_loss(h, b.at("y"));
  });
}

TEST(Gradients, OfABranchThatOneReplicaTakesReachAll) {
  // Only row 7 is marked, so only the last microbatch of the last replica uses l1's weight.
  const auto loss = [](Toy& net, const Batch& b) {
    at::Tensor h = net.layer(0, b.at("x")) + net.layers[1]->bias;
    if (b.at("marked").any().item<bool>()) h = h + at::linear(h, net.layers[1]->weight) * b.at("marked");
    return at::cross_entropy_loss(net.through(2, 4, h), b.at("y"));
  };
  for (const std::string& config : layouts("microbatches=2")) {
    Twins twins(toy(loss), config);
    for (const int marked : {-1, 7, -1}) {
      Batch batch = toy_batch(8);
      batch["marked"] = at::arange(8).eq(marked).unsqueeze(1);
      twins.expect_same_step(batch);
      twins.expect_same_update();
    }
  }
}

TEST(Gradients, FollowFreezingAndUnfreezingBetweenSteps) {
  for (const std::string& config : layouts("microbatches=2")) {
    Twins twins(toy(toy_loss), config);
    for (const size_t frozen : {4, 0, 7, 2}) {
      for (const Subject* subject : {&twins.plain, &twins.spread}) {
        for (size_t i = 0; at::Tensor& parameter : subject->module->parameters())
          parameter.set_requires_grad(i++ >= frozen);
      }
      twins.expect_same_step(toy_batch(8));
      twins.expect_same_update();
    }
  }
}

TEST(Update, LeavesTheGradientsOfAnotherOptimizer) {
  Twins twins(toy(toy_loss), layouts("microbatches=2").back());
  const auto half = [](const Subject& subject, int which) {
    const Parameters all = subject.module->parameters();
    return torch::optim::SGD(Parameters(all.begin() + 4 * which, all.begin() + 4 * which + 4), 0.1);
  };
  for (const int which : {0, 0, 1}) {
    twins.expect_same_step(toy_batch(8));
    torch::optim::SGD ours = half(twins.spread, which);
    torch::optim::SGD theirs = half(twins.plain, which);
    twins.model.update(ours);
    theirs.step();
    theirs.zero_grad();
    twins.expect_same_gradients();
    twins.expect_same_state();
  }
}

TEST(Freezing, MayChangeInsideAStep) {
  const auto adversarial = [](Toy& net, const Batch& b) {
    const at::Tensor made = net.through(0, 3, b.at("x"));
    net.layers[3]->weight.requires_grad_(true);
    const at::Tensor judged = net.layer(3, made.detach()).square().mean();
    net.layers[3]->weight.requires_grad_(false);
    return judged - net.layer(3, made).mean();
  };
  Twins twins(toy(adversarial), pipeline("microbatches=2"));
  for (int step = 0; step < 2; ++step) {
    const double loss = twins.model.train_step(toy_batch(8), twins.spread.loss).loss();
    const at::Tensor plain = twins.plain.loss(toy_batch(8));
    // Plain LibTorch asks again during backward().
    static_cast<Toy&>(*twins.plain.module).layers[3]->weight.requires_grad_(true);
    twins.expect_as_plain(plain, loss);
    twins.expect_same_update();
  }
}

TEST(Freezing, MayNotEndBetweenAccumulatedBatches) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  const at::Tensor weight = twins.spread.module->named_parameters()["l2.weight"].requires_grad_(false);
  twins.model.train_step(toy_batch(8), twins.spread.loss, {.accumulate = true});
  weight.requires_grad_(true);
  EXPECT_THAT(error_of([&] { twins.model.train_step(toy_batch(8), twins.spread.loss); }),
              ::testing::HasSubstr("'l2.weight' was unfrozen"));
}

TEST(Update, RefusesAnOptimizerThatALaterPlanHasLeftBehind) {
  if (World::join().size() != 2) GTEST_SKIP() << "the cuts are those of two partitions";
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  auto& net = static_cast<Toy&>(*twins.spread.module);
  twins.model.eval_step(toy_batch(8), [&](const Batch& b) { return net.through(0, 2, b.at("x")).mean(); });
  std::vector<at::Tensor> local;
  for (const auto& [name, parameter] : twins.model.local_parameters()) local.push_back(parameter);
  torch::optim::SGD optimizer(local, 0.1);
  twins.model.train_step(toy_batch(8), twins.spread.loss);
  EXPECT_THAT(error_of([&] { twins.model.update(optimizer); }), ::testing::HasSubstr("under an earlier plan"));
}

}  // namespace
}  // namespace pipewright::testing

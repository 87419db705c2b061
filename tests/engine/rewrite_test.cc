// Rewrites in fp32, where the kernels apply: each pattern is taken, and trains as plain LibTorch does.
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "models/encoder_decoder.h"
#include "models/gpt2.h"
#include "models/token_loss.h"
#include "models/unet.h"
#include "passes/fusion.h"
#include "proto/files.h"
#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr double kTolerance = 2e-5;

class Rewrites : public ::testing::Test {
 protected:
  Rewrites() { torch::set_default_dtype(caffe2::TypeMeta::Make<float>()); }
  ~Rewrites() override { torch::set_default_dtype(caffe2::TypeMeta::Make<double>()); }
};

void expect_near_step(Twins& twins, const Batch& batch) {
  const double loss = twins.model.train_step(batch, twins.spread.loss).loss();
  const at::Tensor expected = twins.plain.loss(batch);
  expected.backward();
  EXPECT_NEAR(loss, expected.item<double>(), kTolerance);
  EXPECT_EQ(difference(twins.model.gather_gradients(), gradients_of(*twins.plain.module), kTolerance), "");
  EXPECT_EQ(difference(twins.model.gather_state(), state_of(*twins.plain.module), kTolerance), "");
}

using Middle = std::function<at::Tensor(Toy&, const at::Tensor&)>;

// Returns the operators that are left of `middle`, which stands between the second layer and the third.
std::string operators_of(const Middle& middle, const std::string& more = "") {
  const SharedFolder folder;
  const auto loss = [&](Toy& net, const Batch& b) {
    return at::cross_entropy_loss(net.layer(3, net.layer(2, middle(net, net.layer(1, net.layer(0, b.at("x")))))),
                                  b.at("y"));
  };
  Twins twins(toy(loss), one_layer_each(absl::StrCat("microbatches=2,report_dir=", (folder / "").string(), more)));
  expect_near_step(twins, toy_batch(9));
  World::join().barrier();
  std::vector<std::string> names;
  for (const auto trace = proto::load_trace(folder / "trace.pb"); const auto& op : trace.operators())
    names.push_back(op.name().substr(6));
  EXPECT_EQ(names.back(), "cross_entropy_loss");
  return absl::StrJoin(names.begin() + 2, names.end() - 2, " ");
}

TEST_F(Rewrites, ARunOfOperatorsOnRowsIsOneKernelUnlessTheConfigSkipsThem) {
  const Middle swiglu = [](Toy&, const at::Tensor& x) { return x.cos() * at::silu(x); };
  EXPECT_EQ(operators_of(swiglu), "mul");
  EXPECT_EQ(operators_of(swiglu, ",skip_rewrites=activation+norm"), "silu mul");
  EXPECT_THAT(operators_of(swiglu, ",skip_rewrites=row_programs"), AllOf(HasSubstr("silu"), HasSubstr("cos")));
}

TEST_F(Rewrites, LayersOfOneInputShareAKernelUnlessPinsOrStagesKeepThemApart) {
  const ToyLoss loss = [](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    return (net.layer(1, h).tanh() * net.layer(2, h) + net.layer(3, h)).square().mean();
  };
  for (const std::string& config : {pipeline("microbatches=2"), one_layer_each("microbatches=2")}) {
    Twins twins(toy(loss), config);
    expect_near_step(twins, toy_batch(8));
  }
}

TEST_F(Rewrites, AGradientPassesThroughAnActivationThatIsAppliedInPlaceWithoutOne) {
  const Middle straight_through = [](Toy&, const at::Tensor& x) {
    at::Tensor y = x * 2;
    const at::NoGradGuard no_grad;
    return at::silu_(y);
  };
  EXPECT_EQ(operators_of(straight_through), "mul silu_");
}

TEST_F(Rewrites, AProductTakesAnyWeightAndOnlyATrueBias) {
  EXPECT_EQ(operators_of([](Toy& net, const at::Tensor& x) {
              return x.matmul(net.layers[0]->weight.t()) + net.layers[0]->bias;
            }),
            "add");
  EXPECT_EQ(operators_of([](Toy& net, const at::Tensor& x) { return x.matmul(net.layers[0]->weight.tanh()).add_(x); }),
            "tanh matmul add_");
  EXPECT_EQ(operators_of([](Toy& net, const at::Tensor& x) {
              return at::layer_norm(x, {kWidth}, net.layers[1]->bias.exp(), net.layers[0]->bias);
            }),
            "layer_norm");
}

TEST_F(Rewrites, TheLinearRuleIsSkippedUnderEitherOfItsNames) {
  const auto rules_without = [](const std::string& name) {
    std::vector<std::string_view> names;
    for (const NamedRule& rule : rules_of(parse_config("rewrites=true,skip_rewrites=" + name).message()))
      names.push_back(rule.name);
    return names;
  };
  EXPECT_THAT(rules_without("norm"), ::testing::Contains("linear"));
  EXPECT_THAT(rules_without("linear"), ::testing::Not(::testing::Contains("linear")));
  EXPECT_EQ(rules_without("product"), rules_without("linear"));
}

TEST_F(Rewrites, CrossEntropyInEveryFormAndWithItsLogitsInUse) {
  const std::vector<std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>> losses{
      [](auto& logits, auto& y) { return at::cross_entropy_loss(logits, y, {}, at::Reduction::Mean, 2); },
      [](auto& logits, auto& y) { return at::cross_entropy_loss(logits, y, {}, at::Reduction::None).square().mean(); },
      [](auto& logits, auto& y) { return at::cross_entropy_loss(logits, y, {}, at::Reduction::Sum) / y.size(0); },
      [](auto& logits, auto& y) { return at::cross_entropy_loss(logits, y, {}, at::Reduction::Mean, -100, 0.1); },
      [](auto& logits, auto& y) { return at::cross_entropy_loss(logits, y, at::arange(kWidth) + 1.0); },
      [](auto& logits, auto& y) { return at::cross_entropy_loss((logits / 0.3).tanh_() * 0.3, y); },
      [](auto& logits, auto& y) { return at::cross_entropy_loss(logits.tanh(), y); },
      [](auto& logits, auto& y) { return at::cross_entropy_loss(logits.log_softmax(-1) * 2, y); },
      [](auto& logits, auto& y) { return at::cross_entropy_loss(logits, y) + logits.square().mean(); }};
  for (const auto& loss : losses) {
    Twins twins(
        toy([&](Toy& net, const Batch& b) { return loss(net.layer(3, net.through(0, 3, b.at("x"))), b.at("y")); }),
        one_layer_each("microbatches=3"));
    expect_near_step(twins, toy_batch(10));
  }
}

// The loss is the sum of what dropout let through, so each row of the bias's gradient must show the forward's mask.
TEST_F(Rewrites, DropoutHasOneMaskForwardBackwardAndWhenRead) {
  for (const bool reads : {false, true}) {
    for (const std::string& schedule : schedules()) {
      Twins twins(toy(toy_loss), one_layer_each("microbatches=2," + schedule));
      auto& net = dynamic_cast<Toy&>(*twins.spread.module);
      double read = 0;
      const StepResult result = twins.model.train_step(toy_batch(64), [&](const Batch& b) {
        const at::Tensor x = net.through(0, 3, b.at("x"));
        const at::Tensor y = x + at::dropout(net.layer(3, x), 0.5, true);
        if (reads) read += y.mean().item<double>() / 2;
        return StepOutput{.loss = y.mean(), .tensors = {{"kept", y.ne(x)}}};
      });
      const at::Tensor kept = result.concat("kept").to(at::kFloat);
      EXPECT_NEAR(kept.mean().item<double>(), 0.5, 0.12);
      EXPECT_TRUE(at::allclose(twins.model.gather_gradients().at("l3.bias"), kept.mean(0) * 2 / kWidth));
      if (reads) {
        EXPECT_NEAR(read, result.loss(), 1e-6);
      }
    }
  }
}

Batch tokens() {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  return {{"ids", at::randint(301, {6, 35}, generator, at::kLong)},
          {"mask", at::arange(35).lt(at::randint(1, 36, {6, 1}, generator, at::kLong))},
          {"images", at::randn({6, 3, 13, 10}, generator)}};
}

std::function<Subject()> gpt2(double dropout) {
  return [=]() -> Subject {
    models::Gpt2 net(models::Gpt2Options{301, 35, 64, 2, 4, dropout});
    return {net.ptr(),
            [net](const Batch& b) mutable { return models::token_loss(net(b.at("ids")), b.at("ids").flip(1)); }};
  };
}

TEST_F(Rewrites, WholeModelsTrainAsPlainUnderEverySchedule) {
  const auto encoder_decoder = []() -> Subject {
    models::EncoderDecoder net(models::EncoderDecoderOptions{301, 35, 16, 1, 2, 0});
    return {net.ptr(), [net](const Batch& b) mutable {
              return models::token_loss(net(b.at("ids"), b.at("mask"), b.at("ids"), b.at("mask")),
                                        b.at("ids").masked_fill(~b.at("mask"), models::kIgnoredLabel));
            }};
  };
  const auto unet = []() -> Subject {
    models::UNet net(models::UNetOptions{3, 2, 4, 1});
    return {net.ptr(), [net](const Batch& b) mutable { return net(b.at("images")).square().mean(); }};
  };
  for (const std::string& schedule : schedules(2)) {
    SCOPED_TRACE(schedule);
    for (const auto& [make, microbatches] : {std::pair(gpt2(0), 2), {encoder_decoder, 3}, {unet, 1}}) {
      Twins twins(make, pipeline(absl::StrCat("microbatches=", microbatches, ",", schedule)));
      expect_near_step(twins, tokens());
    }
  }
}

TEST_F(Rewrites, DrawsDoNotDependOnTheScheduleOrOnRecomputation) {
  NamedTensors first;
  for (const std::string& schedule : schedules(2)) {
    Twins twins(gpt2(0.2), pipeline("microbatches=2," + schedule));
    twins.model.train_step(tokens(), twins.spread.loss);
    const NamedTensors gradients = twins.model.gather_gradients();
    if (first.empty()) first = gradients;
    EXPECT_EQ(difference(gradients, first, kTolerance), "") << schedule;
  }
}

TEST_F(Rewrites, TheLossCurveIsTheSameWithAndWithoutThem) {
  Twins with(gpt2(0), pipeline("microbatches=2"));
  Twins without(gpt2(0), pipeline("microbatches=2,rewrites=false"));
  torch::optim::AdamW first(with.spread.module->parameters(), 3e-3);
  torch::optim::AdamW second(without.spread.module->parameters(), 3e-3);
  double loss = 0;
  for (int step = 0; step < 30; ++step) {
    loss = with.model.train_step(tokens(), with.spread.loss).loss();
    EXPECT_NEAR(without.model.train_step(tokens(), without.spread.loss).loss(), loss, 1e-3) << step;
    with.model.update(first);
    without.model.update(second);
  }
  EXPECT_LT(loss, 3);
}

TEST_F(Rewrites, SkippingAnUnknownOneIsRefused) {
  EXPECT_THAT(error_of([] { Twins(toy(toy_loss), pipeline("skip_rewrites=atention")); }),
              AllOf(HasSubstr("\"atention\""), HasSubstr("attention, norm")));
}

}  // namespace
}  // namespace pipewright::testing

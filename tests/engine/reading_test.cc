// Code that asks for the contents of an activation.
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;

TEST(Reading, RoutesRowsToExpertsAndWarnsOnce) {
  const auto loss = [](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    const at::Tensor choice = h.select(1, 0).gt(0).to(at::kLong);
    at::Tensor mixed = torch::zeros_like(h) + net.layers[1]->bias + net.layers[2]->bias;
    for (int expert = 0; expert < 2; ++expert) {
      const at::Tensor rows = choice.eq(expert).nonzero().squeeze(1);
      mixed.index_add_(0, rows, net.layer(1 + expert, h.index_select(0, rows)));
    }
    return at::cross_entropy_loss(net.layer(3, mixed), b.at("y"));
  };
  expect_trains_as_plain(loss);

  const Warnings warnings;
  Twins twins(toy(loss), pipeline("microbatches=4"));
  for (int step = 0; step < 3; ++step) twins.model.train_step(toy_batch(8), twins.spread.loss);
  EXPECT_EQ(warnings.count("reads an activation (item, nonzero, a boolean index) in or after module 'l0'"), 1);
}

TEST(Reading, AMaskKeepsTheGradientOfWhatItSelects) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    at::Tensor h = net.through(0, 2, b.at("x")).clone();
    const at::Tensor negative = h.lt(0);
    h.index_put_({negative}, h.index({negative}) * 0.1);
    const at::Tensor out = net.through(2, 4, h);
    return at::cross_entropy_loss(out, b.at("y")) + out.masked_select(out.gt(0)).mean();
  });
}

TEST(Reading, ServesOperatorsThatFailOnZeros) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor factor =
        at::linalg_cholesky(net.layers[0]->weight.mm(net.layers[0]->weight.t()) + at::eye(kWidth));
    return at::cross_entropy_loss(net.through(1, 4, b.at("x").mm(factor)), b.at("y"));
  });
}

TEST(Reading, WeighsALossByLabelsThatTheModelChose) {
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor guess = net.layer(0, b.at("x"));
    return at::cross_entropy_loss(net.through(1, 4, guess), guess.argmax(1).masked_fill(guess.amax(1).lt(0.6), -100));
  });
}

TEST(Reading, SeesTheDrawsOfTheRealRun) {
  Twins twins(toy(toy_loss), one_layer_each("microbatches=2"));
  std::vector<double> read;
  const StepResult result = twins.model.train_step(toy_batch(8), [&](const Batch& b) {
    auto& net = static_cast<Toy&>(*twins.spread.module);
    const at::Tensor sum = at::dropout(net.through(0, 4, b.at("x")), 0.5, true).sum();
    read.push_back(sum.item<double>());
    return StepOutput{.loss = sum.square(), .tensors = {{"sum", sum}}};
  });
  for (int i = 0; i < 2; ++i) EXPECT_DOUBLE_EQ(result.each("sum")[i].item<double>(), read[i]);
}

TEST(Reading, SeesWhatEarlierMicrobatchesLeftInABuffer) {
  std::vector<double> read;
  const auto loss = [&](Toy& net, const Batch& b) {
    const at::Tensor h = net.through(0, 3, b.at("x"));
    net.total.add_(h.detach().sum(0));
    read.push_back(net.total.sum().item<double>());
    return at::cross_entropy_loss(net.layer(3, h), b.at("y"));
  };
  Twins twins(toy(loss), one_layer_each("microbatches=3"));
  twins.model.train_step(toy_batch(6), twins.spread.loss);
  const std::vector<double> ours = std::exchange(read, {});
  for (int i = 0; i < 3; ++i) twins.plain.loss(slice_batch(toy_batch(6), Slice(i, 3)));
  EXPECT_THAT(ours, ::testing::Pointwise(::testing::DoubleNear(1e-9), read));
  twins.expect_same_state();
}

TEST(Equal, IsTrueForOneValueAndCostsNoRead) {
  const Warnings warnings;
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x"));
    EXPECT_TRUE(at::equal(h, h) && at::equal(h + b.at("x"), h + b.at("x")));
    EXPECT_FALSE(at::equal(h, net.layer(1, h)) || at::equal(h, h[0]));
    return at::cross_entropy_loss(net.through(1, 4, h), b.at("y"));
  });
  EXPECT_EQ(warnings.count("reads an activation"), 0);
}

int calls = 0;
at::Tensor counted(const at::Tensor& x) {
  calls += x.is_cpu() ? 1 : 0;
  return x.clone();
}
TORCH_LIBRARY(reading_test, library) { library.def("counted", &counted); }

// Each token depends on all before it, through a cache, and the text ends when a token comes a third time.
NamedTensors generate(Toy& net, int64_t first) {
  const auto op = c10::Dispatcher::singleton()
                      .findSchemaOrThrow("reading_test::counted", "")
                      .typed<at::Tensor(const at::Tensor&)>();
  at::Tensor tokens = torch::full({1}, first, at::kLong);
  const at::Tensor cache = torch::zeros({32, kWidth});
  for (int position = 0; tokens.eq(tokens[-1]).sum().item<int64_t>() < 3; ++position) {
    cache[position] = op.call(net.through(0, 2, at::one_hot(tokens[-1], kWidth).to(at::kDouble) * 9));
    tokens = at::cat({tokens, net.through(2, 4, cache.slice(0, 0, position + 1).sum(0) * 9).argmax().unsqueeze(0)});
  }
  return {{"tokens", tokens}, {"cache", cache}};
}

TEST(Run, GeneratesAsThePlainModelAndRunsNoOperatorTwice) {
  for (const std::string& config : layouts("microbatches=2")) {
    Twins twins(toy(toy_loss), config);
    // Before there is a plan, and with one. Replicas generate different texts, and different numbers of them.
    for (int round = 0; round < 2; ++round) {
      for (int first = 0; first <= twins.model.replica(); ++first) {
        const NamedTensors expected = generate(static_cast<Toy&>(*twins.plain.module), first);
        EXPECT_EQ(difference(twins.model.run([&] { return generate(static_cast<Toy&>(*twins.spread.module), first); }),
                             expected),
                  "");
      }
      twins.expect_same_step(toy_batch(8));
      twins.expect_same_update();
    }
    calls = 0;
    const NamedTensors text = twins.model.run([&] { return generate(static_cast<Toy&>(*twins.spread.module), 0); });
    int total = 0;
    for (const std::string& count : World::join().all_gather(std::to_string(calls))) total += std::stoi(count);
    EXPECT_EQ(total, (text.at("tokens").size(0) - 1) * twins.model.replicas());
  }
}

TEST(Run, ThatThrowsOnOneRankFailsItsPipelineAlone) {
  Twins twins(toy(toy_loss), layouts("microbatches=2").back());
  auto& net = static_cast<Toy&>(*twins.spread.module);
  const std::string error = error_of([&] {
    twins.model.run([&]() -> NamedTensors {
      if (World::join().rank() == 0) throw std::runtime_error("no prompt");
      return generate(net, 0);
    });
  });
  EXPECT_THAT(error, HasSubstr(twins.model.replica() == 0 ? "no prompt" : "no error"));
  twins.expect_same_step(toy_batch(8));
}

}  // namespace
}  // namespace pipewright::testing

// Under static_mode, a step calls its function once for each shape, and still gives the plain model's gradients.
#include <absl/strings/str_cat.h>

#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

// Returns how often the step function was called for four microbatches.
int calls_for(const ToyLoss& loss, const Batch& batch, const std::string& warning = "") {
  const Warnings warnings;
  Twins twins(toy(loss), one_layer_each("microbatches=4,static_mode=true"));
  int calls = 0;
  const auto counted = [&](const Batch& b) { return ++calls, twins.spread.loss(b); };
  twins.expect_as_plain(twins.plain.loss(batch), twins.model.train_step(batch, counted).loss());
  EXPECT_EQ(warnings.count("static_mode has no effect, because the step function " + warning), warning.empty() ? 0 : 1);
  return calls;
}

// The microbatches have 1, 2, 0 and 2 labels.
Batch with_gaps(int64_t rows) {
  Batch batch = toy_batch(rows);
  batch.at("y").index_fill_(0, at::tensor({0, 4, 5}, at::kLong), -100);
  return batch;
}

TEST(StaticMode, ComputesEachMicrobatchsOwnMasksAndCounts) {
  const ToyLoss loss = [](Toy& net, const Batch& b) {
    const at::Tensor mask = b.at("x").data().gt(0).to(at::kDouble).mul_(torch::arange(kWidth));
    at::Tensor joined = at::zeros_like(mask);
    joined.add_(net.through(0, 2, b.at("x") * mask));
    return at::cross_entropy_loss(net.through(2, 4, joined + at::ones_like(joined)) * mask, b.at("y"));
  };
  EXPECT_EQ(calls_for(loss, with_gaps(8)), 1);
  EXPECT_EQ(calls_for(loss, with_gaps(10)), 2);
}

TEST(StaticMode, TellsEveryViewOfEveryKnownTensorApart) {
  const ToyLoss loss = [](Toy& net, const Batch& b) {
    at::Tensor h = net.through(0, 4, b.at("x"));
    for (int factor = 1; factor < 6; ++factor) {
      const at::Tensor scaled = b.at("x") * factor;
      for (int column = 0; column < kWidth; ++column) h = (h * scaled.narrow(1, column, 1)).sin() + h;
    }
    return at::cross_entropy_loss(h, b.at("y"));
  };
  EXPECT_EQ(calls_for(loss, toy_batch(8)), 1);
}

TEST(StaticMode, RecordsAMicrobatchForWhichTheProgramWouldReadOtherNumbersOrShapes) {
  const ToyLoss branches = [](Toy& net, const Batch& b) {
    const at::Tensor has_gap = b.at("y").lt(0);
    const at::Tensor h = net.through(0, 4, b.at("x"));
    return at::cross_entropy_loss(has_gap.any().item<bool>() ? h.masked_fill(has_gap.unsqueeze(1), 0) : h, b.at("y"));
  };
  EXPECT_EQ(calls_for(branches, with_gaps(8)), 2);
  const ToyLoss selects = [](Toy& net, const Batch& b) {
    const at::Tensor kept = b.at("y").ge(0);
    return at::cross_entropy_loss(net.through(0, 4, b.at("x")).index({kept}), b.at("y").index({kept}));
  };
  EXPECT_GE(calls_for(selects, with_gaps(8)), 3);
  const ToyLoss selects_activations = [](Toy& net, const Batch& b) {
    return net.through(0, 4, b.at("x")).masked_select(b.at("x").gt(0)).mean();
  };
  EXPECT_GE(calls_for(selects_activations, toy_batch(8)), 4);
}

TEST(StaticMode, GivesWayToWhatItCannotFollow) {
  const ToyLoss by_pointer = [](Toy& net, const Batch& b) {
    const at::Tensor x = b.at("x").clone();
    for (double& number : std::span(x.data_ptr<double>(), x.numel())) number = std::abs(number);
    return toy_loss(net, {{"x", x}, {"y", b.at("y")}});
  };
  EXPECT_EQ(calls_for(by_pointer, toy_batch(8), "takes the contents of a tensor through a pointer"), 4);
  const ToyLoss by_blob = [](Toy& net, const Batch& b) {
    static double factor = 2;
    return toy_loss(net, {{"x", b.at("x") * at::from_blob(&factor, {1})}, {"y", b.at("y")}});
  };
  EXPECT_EQ(calls_for(by_blob, toy_batch(8), "uses a tensor that no recorded operator made"), 4);
  const ToyLoss reads = [](Toy& net, const Batch& b) {
    const at::Tensor loss = toy_loss(net, b);
    return loss.item<double>() > 1e9 ? loss * 0 : loss;
  };
  EXPECT_EQ(calls_for(reads, toy_batch(8), "reads an activation"), 4);
}

TEST(StaticMode, ChangesNoDrawAndNoBuffer) {
  const ToyLoss loss = [](Toy& net, const Batch& b) {
    net.count.add_(1);
    const bool has_gap = b.at("y").lt(0).any().item<bool>();
    const at::Tensor h = at::dropout(net.through(0, 2, b.at("x") + at::rand_like(b.at("x")) * net.count), 0.5, true);
    net.total.add_(h.detach().sum(0), has_gap ? 2 : 1);
    return at::cross_entropy_loss(net.through(2, 4, h), b.at("y"));
  };
  std::vector<NamedTensors> results;
  for (const char* setting : {"true", "false"}) {
    Twins twins(toy(loss), one_layer_each(absl::StrCat("microbatches=8,seed=1,static_mode=", setting)));
    twins.model.train_step(with_gaps(16), twins.spread.loss);
    results.push_back(twins.model.gather_gradients());
    results.back().merge(twins.model.gather_state());
  }
  EXPECT_EQ(difference(results[0], results[1], 0), "");
}

}  // namespace
}  // namespace pipewright::testing

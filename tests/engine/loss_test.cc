// The ways in which people write a loss. Each must come out as on the whole batch, or be warned of.
#include <absl/strings/str_cat.h>

#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;
namespace functional = torch::nn::functional;

// Of the toy's output, a mask, and the batch.
using MaskedLoss = at::Tensor (*)(const at::Tensor& h, const at::Tensor& mask, const Batch& batch);
#define MASKED_LOSS(expression)                                                                                        \
  std::pair<const char*, MaskedLoss>(#expression,                                                                      \
                                     []([[maybe_unused]] const at::Tensor& h, [[maybe_unused]] const at::Tensor& mask, \
                                        [[maybe_unused]] const Batch& b) -> at::Tensor { return expression; })

void expect_exact(std::initializer_list<std::pair<const char*, MaskedLoss>> losses,
                  const std::vector<int64_t>& counts) {
  Batch batch = toy_batch(std::ssize(counts));
  batch["mask"] = at::arange(kWidth).lt(torch::tensor(counts).unsqueeze(1));
  batch["y"].masked_fill_(torch::tensor(counts).lt(2), -100);
  for (const auto& [text, loss] : losses) {
    for (const int microbatches : {2, 3, 4}) {
      SCOPED_TRACE(absl::StrCat(text, " in ", microbatches));
      const auto whole = [loss](Toy& net, const Batch& b) {
        return loss(net.through(0, 4, b.at("x")), b.at("mask"), b);
      };
      Twins(toy(whole), one_layer_each(absl::StrCat("microbatches=", microbatches))).expect_same_step(batch);
    }
  }
}

TEST(Loss, MaskedMeansAreExactHoweverTheyAreSpelt) {
  for (const std::vector<int64_t>& counts : {std::vector<int64_t>{1, 2, 6, 5}, {0, 0, 6, 5}, {1, 0, 6, 5}}) {
    expect_exact({MASKED_LOSS(-(h.log_softmax(1) * mask).sum() / mask.sum()),
                  MASKED_LOSS(0.5 * (h.square() * mask).sum() / mask.sum()),
                  MASKED_LOSS((h.square() * mask).sum() / 2 / mask.sum()),
                  MASKED_LOSS((h.square() * mask).sum() / mask.sum().item<double>() / 2),
                  MASKED_LOSS((h.square() * mask).sum().div_(mask.sum())), MASKED_LOSS(h.square().index({mask}).mean()),
                  MASKED_LOSS((h.index({mask}) - b.at("x").index({mask})).square().mean()),
                  MASKED_LOSS(functional::mse_loss(h.index({mask}), b.at("x").index({mask}))),
                  MASKED_LOSS(functional::cross_entropy(h, b.at("y")) + 1e-3),
                  MASKED_LOSS(2 - functional::cross_entropy(h, b.at("y")))},
                 counts);
  }
}

TEST(Loss, AMeanOverRowsStaysOneInAMicrobatchOfOneRow) {
  expect_exact({MASKED_LOSS(((h.square() * mask).sum(1) / mask.sum(1)).mean())}, {1, 2, 6, 5});
}

TEST(Loss, LabelsMayBeActivations) {
  expect_exact({MASKED_LOSS(functional::cross_entropy(h, h.argmin(1)) + functional::cross_entropy(h * 2, h.argmax(1)))},
               {1, 2, 6, 5});
  expect_trains_as_plain([](Toy& net, const Batch& b) {
    const at::Tensor h = net.through(0, 4, b.at("x"));
    at::Tensor loss = functional::cross_entropy(h, h.argmin(1));
    EXPECT_GT(loss.item<double>(), 0);
    return loss;
  });
}

TEST(Loss, IsRecordedOnTheWholeBatchOnlyWhereItLeavesDoubt) {
  const auto calls_for = [](MaskedLoss loss, int rows) {
    int calls = 0;
    Twins twins(toy(toy_loss), pipeline("microbatches=4"));
    twins.model.train_step(toy_batch(rows), [&](const Batch& b) {
      ++calls;
      return loss(static_cast<Toy&>(*twins.spread.module).through(0, 4, b.at("x")), b.at("x").gt(0), b);
    });
    return calls;
  };
  for (const int rows : {4, 9}) {
    EXPECT_EQ(calls_for(MASKED_LOSS(functional::cross_entropy(h, b.at("y"))).second, rows), 4);
    EXPECT_EQ(calls_for(MASKED_LOSS((h * mask).sum() / mask.sum()).second, rows), 4);
    EXPECT_EQ(calls_for(MASKED_LOSS(h.square().mean().sqrt()).second, rows), 4);
    EXPECT_EQ(calls_for(MASKED_LOSS(h.sum() / 2).second, rows), 5);
  }
}

TEST(Loss, RecordingTheWholeBatchLeavesBuffersAndDrawsAlone) {
  const auto step_with = [](bool leaves_doubt) {
    Twins twins(toy(toy_loss), one_layer_each("microbatches=2,seed=1"));
    auto& net = static_cast<Toy&>(*twins.spread.module);
    twins.model.train_step(toy_batch(8), [&](const Batch& b) {
      net.count += b.at("x").size(0);
      const at::Tensor h = at::dropout(net.through(0, 4, b.at("x") + at::randn_like(b.at("x"))), 0.5, true);
      net.total.add_(h.detach().sum(0));
      return leaves_doubt ? h.sum() / h.numel() : h.mean();
    });
    NamedTensors all = twins.model.gather_gradients();
    all.insert({{"count", net.count}, {"total", net.total}});
    return all;
  };
  const Warnings warnings;
  EXPECT_EQ(difference(step_with(true), step_with(false)), "");
  EXPECT_EQ(warnings.count("whole batch"), 0);
}

TEST(Loss, ThatFailsOnTheWholeBatchIsTheMicrobatchesMeanWithAWarning) {
  const Warnings warnings;
  Twins twins(toy([](Toy& net, const Batch& b) { return net.through(0, 4, b.at("x")).view({4, kWidth}).sum(); }),
              pipeline("microbatches=2"));
  const Batch batch = toy_batch(8);
  const double loss = twins.model.train_step(batch, twins.spread.loss).loss();
  twins.expect_as_plain(
      (twins.plain.loss(slice_batch(batch, Slice(0, 2))) + twins.plain.loss(slice_batch(batch, Slice(1, 2)))) / 2,
      loss);
  EXPECT_EQ(warnings.count("could not be recorded on the whole batch"), 1);
}

at::Tensor in_batch_negatives(Toy& net, const Batch& b) {
  const at::Tensor scores = net.through(0, 4, b.at("x")).mm(net.through(0, 4, b.at("x").cos()).t());
  return at::cross_entropy_loss(scores, at::arange(scores.size(0)));
}

TEST(Loss, ThatMixesRowsIsExactUnderEveryScheduleAndInEvaluation) {
  for (const std::string& schedule : schedules(World::join().size() < 4 ? 2 : 1)) {
    SCOPED_TRACE(schedule);
    Twins twins(toy(in_batch_negatives), pipeline("microbatches=3," + schedule));
    EXPECT_NEAR(twins.model.eval_step(toy_batch(7), twins.spread.loss).loss(),
                twins.plain.loss(toy_batch(7)).item<double>(), 1e-9);
    twins.expect_same_step(toy_batch(8));
    EXPECT_THAT(twins.model.plan().to_string(), HasSubstr("Loss: it needs all forwards first"));
  }
}

TEST(Loss, OfTheOutputsTakesReplicasWithoutRows) {
  Twins twins(toy(toy_loss), layouts("microbatches=2").back());
  const auto outputs = [](const Subject& subject, const Batch& b) -> NamedTensors {
    return {{"h", static_cast<Toy&>(*subject.module).through(0, 4, b.at("x"))}, {"y", b.at("y")}};
  };
  const JoinedLoss loss = [](const NamedTensors& all) { return (all.at("h").cumsum(0).sum(1) * all.at("y")).norm(); };
  for (const int rows : {7, 1}) {
    const StepResult result = twins.model.train_step(
        slice_batch(toy_batch(rows, 1), twins.model.replica_slice()),
        [&](const Batch& b) { return StepOutput{.tensors = outputs(twins.spread, b)}; }, {.loss = loss});
    twins.expect_as_plain(loss(outputs(twins.plain, toy_batch(rows, 1))), result.loss());
  }
}

TORCH_LIBRARY(loss_test, library) {
  library.def("within_rows", [](const at::Tensor& x) { return x.cumsum(1); });
  library.def("across_rows", [](const at::Tensor& x) { return x.cumsum(0); });
}

TEST(Loss, ACustomOperatorIsTriedForWhetherItMixesRows) {
  for (const auto& [name, count] : {std::pair("loss_test::within_rows", 0), {"loss_test::across_rows", 1}}) {
    const Warnings warnings;
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<at::Tensor(const at::Tensor&)>();
    Twins twins(
        toy([&](Toy& net, const Batch& b) { return net.through(2, 4, op.call(net.through(0, 2, b.at("x")))).mean(); }),
        pipeline("microbatches=4"));
    for (const int rows : {4, 8}) twins.model.train_step(toy_batch(rows), twins.spread.loss);
    EXPECT_EQ(warnings.count(absl::StrCat(name, ", in or after module 'l1', mixes the rows")), count);
  }
}

TEST(Loss, OfDifferentKindsInAccumulatedBatchesIsAveragedByRowsWithAWarning) {
  const Warnings warnings;
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  const auto root = [](const Subject& subject, const Batch& b) { return subject.loss(b).sqrt(); };
  twins.model.train_step(toy_batch(6), twins.spread.loss, {.accumulate = true});
  twins.model.train_step(toy_batch(2), [&](const Batch& b) { return root(twins.spread, b); });
  (0.75 * twins.plain.loss(toy_batch(6)) + 0.25 * root(twins.plain, toy_batch(2))).backward();
  twins.expect_same_gradients();
  EXPECT_EQ(warnings.count("put together in different ways"), 1);
}

TEST(Verify, FindsRowsThatMixAndKeepsTheGradients) {
  for (const std::string& config : layouts("microbatches=2")) {
    Twins twins(toy(toy_loss), config);
    const Batch own = slice_batch(toy_batch(8), twins.model.replica_slice());
    EXPECT_LT(twins.model.verify(own, twins.spread.loss).error, 1e-12);
    twins.expect_same_step(toy_batch(8));
    const Warnings warnings;
    const Verification wrong = twins.model.verify(own, [&](const Batch& b) {
      auto& net = static_cast<Toy&>(*twins.spread.module);
      return net.through(1, 4, net.layer(0, b.at("x")).softmax(0)).square().mean();
    });
    EXPECT_GT(wrong.error, 0.01);
    EXPECT_THAT(wrong.to_string(), HasSubstr("The gradient of 'l"));
    twins.expect_same_gradients();
  }
}

TEST(Loss, TermsThatOnlySomeMicrobatchesHaveAreRefused) {
  const auto row_by_row = [](Toy& net, const Batch& b) {
    at::Tensor loss = at::zeros({});
    for (int row = 0; row < b.at("y").size(0); ++row)
      loss = loss + toy_loss(net, slice_batch(b, Slice(row, b.at("y").size(0))));
    return loss;
  };
  Twins twins(toy(row_by_row), pipeline("microbatches=3"));
  EXPECT_THAT(error_of([&] { twins.model.train_step(toy_batch(8), twins.spread.loss); }),
              HasSubstr("has 2 cross-entropies or masked means in one microbatch and 3 in another"));
  twins.model.train_step(toy_batch(3), twins.spread.loss, {.accumulate = true});
  EXPECT_THAT(error_of([&] { twins.model.train_step(toy_batch(6), twins.spread.loss); }),
              HasSubstr("StepOutput::weight"));
}

}  // namespace
}  // namespace pipewright::testing

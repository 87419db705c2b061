// The ways in which people write a mean over part of a batch. Each must come out as on the whole batch.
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

// Batches of every kind, and the loss over them.
#include <absl/strings/str_cat.h>

#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;

Batch joined(const std::vector<Batch>& batches) {
  Batch all = batches.front();
  for (size_t i = 1; i < batches.size(); ++i) {
    for (auto& [name, tensor] : all) tensor = at::cat({tensor, batches[i].at(name)});
  }
  return all;
}

// With 3 microbatches, these have 1, 7 and 0 labels that count.
Batch masked_batch() {
  Batch batch = toy_batch(21);
  batch["y"].slice(0, 1, 7).fill_(-100);
  batch["y"].slice(0, 14).fill_(-100);
  return batch;
}

TEST(Microbatches, OfAnyCountGiveTheSameGradients) {
  for (const auto& [rows, microbatches] : {std::pair(8, 3), {2, 8}, {1, 2}, {16, 1}, {16, 2}, {16, 4}, {16, 16}}) {
    for (const std::string& schedule : schedules()) {
      for (const std::string& config : layouts(absl::StrCat(schedule, ",microbatches=", microbatches))) {
        SCOPED_TRACE(absl::StrCat(config, " on ", rows, " rows"));
        Twins twins(toy(toy_loss), config);
        twins.expect_same_step(toy_batch(rows));
        twins.expect_same_update();
      }
    }
  }
}

TEST(Microbatches, AndStepsMayHaveAnyLengths) {
  const auto loss = [](Toy& net, const Batch& b) {
    return at::cross_entropy_loss(net.through(0, 4, b.at("x")).flatten(0, -2), b.at("y").flatten());
  };
  Twins twins(toy(loss), pipeline("microbatches=2"));
  for (const std::vector<int>& lengths : {std::vector{5, 9, 3}, {8}, {12, 0}, {4}}) {
    std::vector<Batch> flat;
    Microbatches<Batch> cut;
    for (const int length : lengths) {
      flat.push_back(toy_batch(2 * length, length));
      cut.items.push_back(
          {{"x", flat.back()["x"].view({2, length, kWidth})}, {"y", flat.back()["y"].view({2, length})}});
    }
    twins.expect_as_plain(twins.plain.loss(joined(flat)), twins.model.train_step(cut, twins.spread.loss).loss());
    twins.expect_same_update();
  }
}

struct Mixed {
  bool flag;
  int number;
  std::string text;
  at::Tensor absent;
  at::Tensor x_by_column;
  std::vector<int64_t> labels;
};

Mixed slice(const Mixed& m, const Slice& s) {
  return {m.flag, m.number, m.text, s(m.absent), s(m.x_by_column, 1), s.rows(m.labels)};
}

TEST(Batches, MayHoldSettingsListsAndRowsOnAnyAxis) {
  Twins twins(toy(toy_loss), pipeline("microbatches=3"));
  Batch batch = toy_batch(8);
  const int64_t* labels = batch["y"].data_ptr<int64_t>();
  const Mixed mixed{true, 3, "three", {}, batch["x"].t(), {labels, labels + 8}};
  const StepResult result = twins.model.train_step(mixed, [&](const Mixed& m) {
    EXPECT_TRUE(m.flag && m.number == 3 && m.text == "three" && !m.absent.defined());
    return twins.spread.loss({{"x", m.x_by_column.t()}, {"y", torch::tensor(m.labels)}});
  });
  twins.expect_as_plain(twins.plain.loss(batch), result.loss());
}

TEST(Batches, OfBuiltInTypesNeedNoHook) {
  const at::Tensor rows = at::arange(5);
  const auto nested = std::tuple(std::pair(rows, 7), std::vector{rows, rows}, torch::data::Example<>(rows, rows),
                                 std::map<int, std::optional<at::Tensor>>{{0, rows}, {1, std::nullopt}},
                                 std::string("whole"), std::array{rows});
  const auto [pair, list, example, map, text, array] = slice_batch(nested, Slice(1, 2));
  for (const at::Tensor& part : {pair.first, list[1], example.data, example.target, *map.at(0), array[0]}) {
    EXPECT_TRUE(at::equal(part, at::arange(3, 5)));
  }
  EXPECT_TRUE(pair.second == 7 && !map.at(1) && text == "whole");
  EXPECT_EQ(Slice(2, 3).range(8), std::pair(int64_t{6}, int64_t{8}));
}

TEST(Batches, WhoseMembersDisagreeAreRefusedWithTheAxisToUse) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  const auto error_for = [&](const auto& batch) {
    return error_of([&] { twins.model.train_step(batch, [](const auto&) { return at::Tensor(); }); });
  };
  EXPECT_THAT(error_for(std::pair(at::zeros({8, 80}), at::zeros({80, 8}))),
              ::testing::AllOf(HasSubstr("8 rows on axis 0 (shape [8, 80])"), HasSubstr("s(tensor, 1)")));
  EXPECT_THAT(error_for(at::zeros({})), HasSubstr("has no axis 0"));
  EXPECT_THAT(error_for(at::Tensor()), HasSubstr("no member with rows"));
}

TEST(Batches, MayRunOutOnOneReplicaAndThenOnAll) {
  Twins twins(toy(toy_loss), layouts("microbatches=2").back());
  EXPECT_TRUE(twins.model.train_step(std::optional<Batch>(), twins.spread.loss).done());

  const bool last = twins.model.replica() == twins.model.replicas() - 1;
  const StepResult result =
      twins.model.train_step(last ? std::optional(toy_batch(5)) : std::nullopt, twins.spread.loss);
  EXPECT_FALSE(result.done());
  EXPECT_EQ(result.weight(), 5);
  twins.expect_as_plain(twins.plain.loss(toy_batch(5)), result.loss());
  twins.expect_same_update();

  EXPECT_TRUE(twins.model.train_step(std::optional<Batch>(), twins.spread.loss).done());
  twins.expect_same_update();
}

at::Tensor two_terms(Toy& net, const Batch& b) {
  const at::Tensor h = net.through(0, 2, b.at("x"));
  at::Tensor loss = 0.5 * at::cross_entropy_loss(net.through(2, 4, h), b.at("y"), at::arange(1.0, kWidth + 1));
  loss += h.square().mean() / 4;
  return loss - at::stack({at::nll_loss_nd(h.log_softmax(1), b.at("y")), net.layers[1]->weight.norm()}).mean() +
         h.mean().detach();
}

TEST(Loss, IsExactWithMicrobatchesThatHaveFewOrNoLabels) {
  const ToyLoss masked_mean = [](Toy& net, const Batch& b) {
    const at::Tensor mask = b.at("y").ge(0);
    return (net.through(0, 4, b.at("x")).sum(1) * mask).sum() / mask.sum();
  };
  for (const ToyLoss& loss : {ToyLoss(toy_loss), ToyLoss(two_terms), masked_mean}) {
    for (const std::string& config : layouts("microbatches=3"))
      Twins(toy(loss), config).expect_same_step(masked_batch());
  }
}

TEST(Loss, TakesAWeightAsGiven) {
  const auto loss = [](Toy& net, const Batch& b) {
    return at::dot(net.through(0, 4, b.at("x")).sum(1), b.at("y").ge(0).to(at::kDouble) / b.at("y").ge(0).sum());
  };
  Twins twins(toy(loss), pipeline("microbatches=3"));
  const StepResult result = twins.model.train_step(masked_batch(), [&](const Batch& b) {
    return StepOutput{twins.spread.loss(b), b.at("y").ge(0).sum().item<double>()};
  });
  EXPECT_EQ(result.weight(), 8);
  twins.expect_as_plain(twins.plain.loss(masked_batch()), result.loss());
}

TEST(Loss, WithNoLabelsAtAllIsZeroAndStillGivesAPlan) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  Batch batch = toy_batch(4);
  batch["y"].fill_(-100);
  const StepResult result = twins.model.train_step(batch, twins.spread.loss);
  EXPECT_EQ(result.loss(), 0);
  EXPECT_EQ(result.weight(), 0);
  twins.expect_same_step(toy_batch(8));
}

TEST(Loss, ThatIsASumIsAveragedOverGivenMicrobatchesWithAWarning) {
  const Warnings warnings;
  Twins twins(toy([](Toy& net, const Batch& b) { return net.through(0, 4, b.at("x")).sum(); }),
              pipeline("microbatches=4"));
  twins.expect_same_step(toy_batch(8));
  twins.expect_same_update();
  EXPECT_EQ(warnings.count("the loss is a sum"), 0);
  const Microbatches<Batch> given{{toy_batch(4), toy_batch(4, 1)}};
  twins.expect_as_plain(twins.plain.loss(joined(given.items)) / 2,
                        twins.model.train_step(given, twins.spread.loss).loss());
  EXPECT_EQ(warnings.count("the loss is a sum"), 1);
}

TEST(Loss, InHalfPrecisionIsTheSameOnEveryRank) {
  Twins twins(toy(toy_loss), layouts("microbatches=3").back());
  const double loss = twins.model
                          .eval_step(slice_batch(toy_batch(8), twins.model.replica_slice()),
                                     [&](const Batch& b) { return twins.spread.loss(b).to(at::kHalf).abs(); })
                          .loss();
  EXPECT_NEAR(loss, twins.plain.loss(toy_batch(8)).item<double>(), 2e-3);
  const std::string bits = absl::StrFormat("%a", loss);
  EXPECT_THAT(World::join().all_gather(bits), ::testing::Each(bits));
}

TEST(Accumulation, EqualsTheJoinedBatchAlsoForALossOfSeveralTerms) {
  const std::vector<Batch> batches{masked_batch(), toy_batch(3, 1), toy_batch(10, 2)};
  for (const ToyLoss& loss : {ToyLoss(toy_loss), ToyLoss(two_terms)}) {
    for (const std::string& config : layouts("microbatches=2")) {
      Twins twins(toy(loss), config);
      for (const Batch& batch : batches) {
        const StepResult result = twins.model.train_step(slice_batch(batch, twins.model.replica_slice()),
                                                         twins.spread.loss, {.accumulate = &batch != &batches.back()});
        EXPECT_NEAR(result.loss(), twins.plain.loss(batch).item<double>(), 1e-9);
      }
      twins.plain.loss(joined(batches)).backward();
      twins.expect_same_gradients();
    }
  }
}

TEST(Accumulation, MustBeClosedBeforeAnUpdateAndMayBeClosedWithNoBatch) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  twins.model.train_step(toy_batch(8), twins.spread.loss, {.accumulate = true});
  torch::optim::SGD optimizer(twins.spread.module->parameters(), 0.1);
  EXPECT_THAT(error_of([&] { twins.model.update(optimizer); }), HasSubstr("accumulate"));
  EXPECT_THAT(error_of([&] { twins.model.clip_grad_norm(1); }), HasSubstr("accumulate"));
  twins.model.eval_step(toy_batch(4), twins.spread.loss);
  twins.model.train_step(std::optional<Batch>(), twins.spread.loss);
  twins.plain.loss(toy_batch(8)).backward();
  twins.expect_same_gradients();
}

TEST(Outputs, ComeBackOnEveryRankAndJoinOverReplicas) {
  for (const std::string& config : layouts("microbatches=2")) {
    Twins twins(toy(toy_loss), config);
    const auto outputs = [](const Subject& subject, const Batch& b) -> NamedTensors {
      auto& net = static_cast<Toy&>(*subject.module);
      const at::Tensor early = net.layer(0, b.at("x"));
      return {{"early", early}, {"class", net.through(1, 4, early).argmax(1)}, {"label", b.at("y")}};
    };
    // The second batch leaves a replica without rows.
    for (const int rows : {7, 1}) {
      const StepResult result =
          twins.model.eval_step(slice_batch(toy_batch(rows), twins.model.replica_slice()),
                                [&](const Batch& b) { return StepOutput{.tensors = outputs(twins.spread, b)}; });
      NamedTensors all;
      for (const char* name : {"early", "class", "label"}) all[name] = twins.model.gather_replicas(result.concat(name));
      EXPECT_EQ(difference(all, outputs(twins.plain, toy_batch(rows))), "");
      EXPECT_FALSE(all["early"].requires_grad());
      if (twins.model.replica() == 0) {
        EXPECT_THAT(error_of([&] { result.each("logits"); }), HasSubstr("class, early, label"));
      }
    }
  }
}

TEST(World, GathersAStringFromEachRank) {
  const World world = World::join();
  const std::vector<std::string> all = world.all_gather(std::string(world.rank(), '\0'));
  ASSERT_EQ(all.size(), world.size());
  for (int rank = 0; rank < world.size(); ++rank) EXPECT_EQ(all[rank], std::string(rank, '\0'));
}

}  // namespace
}  // namespace pipewright::testing

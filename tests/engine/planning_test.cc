// prepare, plan_file, memory_limit and report_dir, in real processes.
#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include <fstream>

#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
namespace optim = torch::optim;

// With "heavy" in the batch, one layer is used many times over, so the cuts fall elsewhere.
at::Tensor lopsided_loss(Toy& net, const Batch& batch) {
  at::Tensor x = batch.at("x");
  const int64_t heavy = batch.at("heavy")[0].item<int64_t>();
  for (int layer = 0; layer < 4; ++layer) {
    for (int i = 0; i < (layer == heavy ? 30 : 1); ++i) x = x + net.layer(layer, x).tanh() / 8;
  }
  return at::cross_entropy_loss(x, batch.at("y"));
}

Batch lopsided_batch(int heavy, int seed) {
  Batch batch = toy_batch(8, seed);
  batch["heavy"] = at::full({8}, heavy, at::kLong);
  return batch;
}

std::vector<int> holders(const DistributedModel& model) { return model.plan().partitions_of("l2.weight"); }

template <class Optimizer, class Options>
void expect_state_moves(const Options& options) {
  for (const std::string& config : layouts("microbatches=4,pipeline=interleaved")) {
    SCOPED_TRACE(config);
    Twins twins(toy(lopsided_loss), config);
    Optimizer ours(twins.spread.module->parameters(), options);
    Optimizer theirs(twins.plain.module->parameters(), options);
    std::set<std::vector<int>> places;
    for (int step = 0; step < 4; ++step) {
      twins.expect_same_step(lopsided_batch(step % 2 * 3, step));
      // Between a step and its update, so that the gradients move too.
      twins.model.prepare(lopsided_batch((step + 1) % 2 * 3, 0), twins.spread.loss, {ours});
      places.insert(holders(twins.model));
      twins.model.update(ours);
      theirs.step();
      theirs.zero_grad();
      twins.expect_same_state();
      EXPECT_EQ(ours.state().size(), twins.model.local_parameters().size());
    }
    EXPECT_EQ(places.size(), twins.model.replicas() == World::join().size() ? 1 : 2);
  }
}

TEST(Prepare, MovesGradientsAndTheStateOfEveryStockOptimizer) {
  expect_state_moves<optim::AdamW>(optim::AdamWOptions(0.01).eps(1e-4).amsgrad(true));
  expect_state_moves<optim::Adam>(optim::AdamOptions(0.01).eps(1e-4));
  expect_state_moves<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9));
  expect_state_moves<optim::RMSprop>(optim::RMSpropOptions(0.01).eps(1e-4).momentum(0.5).centered(true));
  expect_state_moves<optim::Adagrad>(optim::AdagradOptions(0.01).eps(1e-4));
}

TEST(Prepare, RunsNoStepAndChangesNoDraw) {
  const auto loss = [](Toy& net, const Batch& b) {
    net.count.add_(1);
    return at::dropout(net.through(0, 4, b.at("x")), 0.5, true).square().mean();
  };
  Twins prepared(toy(loss), pipeline("microbatches=2,seed=1"));
  Twins unprepared(toy(loss), pipeline("microbatches=2,seed=1"));
  prepared.model.prepare(toy_batch(8), prepared.spread.loss);
  EXPECT_THAT(prepared.model.plan().to_string(), HasSubstr("2 microbatches"));
  EXPECT_TRUE(prepared.model.gather_gradients().empty());
  prepared.expect_same_state();
  EXPECT_NEAR(prepared.model.train_step(toy_batch(8), prepared.spread.loss).loss(),
              unprepared.model.train_step(toy_batch(8), unprepared.spread.loss).loss(), 1e-12);
}

TEST(Prepare, RefusesToLeaveStateBehindOrToSplitASum) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  optim::Adam optimizer(twins.spread.module->parameters());
  const auto prepare = [&](const Optimizers& optimizers) {
    return error_of([&] { twins.model.prepare(toy_batch(8), twins.spread.loss, optimizers); });
  };
  twins.model.train_step(toy_batch(8), twins.spread.loss, {.accumulate = true});
  EXPECT_THAT(prepare({optimizer}), HasSubstr("between accumulated batches"));
  twins.model.train_step(toy_batch(8), twins.spread.loss);
  twins.model.update(optimizer);
  EXPECT_THAT(prepare({}), AllOf(HasSubstr("'l0.weight'"), HasSubstr("Pass the optimizer")));
  EXPECT_EQ(prepare({optimizer}), "no error");
}

TEST(PlanFile, OfAnEvaluationDoesNotTrain) {
  const SharedFolder folder;
  Twins first(toy(toy_loss), pipeline("microbatches=4"));
  const double loss = first.model.eval_step(toy_batch(8), first.spread.loss).loss();
  if (World::join().rank() == 0) first.model.plan().save(folder / "plan.txtpb");

  Twins second(toy(toy_loss), pipeline("microbatches=4,plan_file=" + (folder / "plan.txtpb").string()));
  EXPECT_GT(loss, 0);
  EXPECT_GT(second.model.eval_step(toy_batch(8), second.spread.loss).loss(), 0);
  EXPECT_THAT(error_of([&] { second.model.train_step(toy_batch(8), second.spread.loss); }),
              HasSubstr("made for evaluation alone"));
}

TEST(PlanFile, ReplacesTheSearch) {
  const SharedFolder folder;
  Twins first(toy(lopsided_loss), pipeline("microbatches=4,pipeline=zero_bubble,virtual_stages=2,recompute=always"));
  first.model.prepare(lopsided_batch(0, 0), first.spread.loss);
  if (World::join().rank() == 0) first.model.plan().save(folder / "my plan.txtpb");

  const std::string reuse = absl::StrCat("microbatches=4,plan_file=", (folder / "my plan.txtpb").string());
  Twins second(toy(lopsided_loss), pipeline(reuse));
  second.expect_same_step(lopsided_batch(3, 0));
  EXPECT_EQ(second.model.plan().to_string(), first.model.plan().to_string());

  const auto refusal = [](const std::function<Subject()>& make, const std::string& config) {
    Twins twins(make, pipeline(config));
    return error_of([&] { twins.model.train_step(toy_batch(8), twins.spread.loss); });
  };
  const auto other_model = []() -> Subject {
    torch::nn::Linear net(kWidth, 1);
    return {net.ptr(), [net](const Batch& b) mutable { return net(b.at("x")).mean(); }};
  };
  EXPECT_THAT(refusal(other_model, reuse), AllOf(HasSubstr("no parameter \"weight\""), HasSubstr("another model")));
  EXPECT_THAT(refusal(toy(toy_loss), reuse + ",pipeline=simple"), HasSubstr("pipeline=zero_bubble"));
  EXPECT_THAT(refusal(toy(toy_loss), reuse + "x"), HasSubstr("my plan.txtpbx"));
}

// Activations dwarf the parameters.
at::Tensor wide_loss(Toy& net, const Batch& batch) {
  at::Tensor x = batch.at("x").unsqueeze(1).expand({-1, 512, -1});
  for (int i = 0; i < 32; ++i) x = net.layer(i / 8, x).tanh();
  return x.square().mean();
}

TEST(Report, HasAPeakNearThePredictedOneThatAMemoryLimitLowers) {
  const SharedFolder folder;
  const auto peak_under = [&](const std::string& more) {
    SCOPED_TRACE(more);
    Twins twins(toy(wide_loss), pipeline(absl::StrCat("microbatches=8,report_dir=", (folder / "a/b").string(), more)));
    for (int step = 0; step < 2; ++step) {
      twins.expect_same_step(toy_batch(16));
      twins.expect_same_update();
    }
    World::join().barrier();
    const auto data = nlohmann::json::parse(std::ifstream(folder / "a/b/timeline.json")).at("otherData");
    EXPECT_EQ(data.at("step"), 2);
    const double measured = std::ranges::max(data.at("measured_peak_bytes").get<std::vector<double>>());
    EXPECT_NEAR(std::ranges::max(data.at("expected_peak_bytes").get<std::vector<double>>()) / measured, 1, 0.15);
    return static_cast<int64_t>(measured);
  };
  const int64_t unlimited = peak_under(",pipeline=simple");
  peak_under(",pipeline=zero_bubble,virtual_stages=2");
  EXPECT_LE(peak_under(absl::StrCat(",pipeline=simple,memory_limit=", unlimited * 2 / 3)), unlimited * 0.7);
  for (const char* file : {"trace.pb", "plan.txtpb", "report.html"}) EXPECT_GT(file_size(folder / "a/b" / file), 0);
}

TEST(Report, AFailureToPlanOrToWriteReachesEveryRank) {
  const SharedFolder folder;
  const auto refusal = [&](const std::string& config) {
    Twins twins(toy(wide_loss), pipeline(config));
    return error_of([&] { twins.model.train_step(toy_batch(8), twins.spread.loss); });
  };
  EXPECT_THAT(refusal(absl::StrCat("memory_limit=1KiB,report_dir=", (folder / "").string())),
              AllOf(HasSubstr("no plan fits in 1.0 KiB"), HasSubstr("It would fit with memory_limit=")));
  EXPECT_THAT(refusal(absl::StrCat("report_dir=", (folder / "trace.pb/below").string())),
              HasSubstr("cannot make the report_dir"));
}

}  // namespace
}  // namespace pipewright::testing

// Ranks that are not doing the same thing: every rank gets an Error that names a rank and the cause, and goes on.
#include <absl/strings/str_cat.h>

#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// Rank 1 is the odd one. It shares a pipeline with rank 0 in each layout here.
void expect_error_everywhere(const std::function<void(Twins&, bool odd)>& act,
                             const ::testing::Matcher<std::string>& expected) {
  const World world = World::join();
  for (const std::string& config : layouts("microbatches=2,timeout_seconds=20")) {
    if (config.starts_with("ddp=true,partitions=1")) continue;
    SCOPED_TRACE(config);
    Twins twins(toy(toy_loss), config);
    // Before there is a plan, and with one.
    for (int round = 0; round < 2; ++round) {
      const std::string error = error_of([&] { act(twins, world.rank() == 1); });
      EXPECT_THAT(error, AllOf(HasSubstr("rank 1"), expected));
      EXPECT_THAT(world.all_gather(error), ::testing::Each(error));
      twins.expect_same_step(toy_batch(8));
      twins.expect_same_update();
    }
  }
}

TEST(Agreement, BatchesOfDifferentSizes) {
  expect_error_everywhere([](Twins& t, bool odd) { t.model.train_step(toy_batch(odd ? 7 : 8), t.spread.loss); },
                          AllOf(HasSubstr("batches of different sizes"), HasSubstr("4 + 3 rows")));
}

TEST(Agreement, BatchesWithDifferentContents) {
  expect_error_everywhere([](Twins& t, bool odd) { t.model.train_step(toy_batch(8, odd ? 1 : 0), t.spread.loss); },
                          AllOf(HasSubstr("different contents"), HasSubstr("replica()")));
}

TEST(Agreement, DifferentOperators) {
  expect_error_everywhere(
      [](Twins& t, bool odd) {
        t.model.train_step(toy_batch(8),
                           [&](const Batch& b) { return odd ? t.spread.loss(b).sin() : t.spread.loss(b).cos(); });
      },
      HasSubstr("different operators"));
}

TEST(Agreement, AReadThatOnlyOneRankMakesEvenIfItsErrorIsSwallowed) {
  expect_error_everywhere(
      [](Twins& t, bool odd) {
        t.model.train_step(toy_batch(8), [&](const Batch& b) {
          at::Tensor loss = t.spread.loss(b);
          if (odd) error_of([&] { loss.item<double>(); });
          return loss;
        });
      },
      HasSubstr("in train_step"));
}

TEST(Agreement, AStepFunctionThatThrowsOnOneRank) {
  for (const bool others_read : {false, true}) {
    expect_error_everywhere(
        [&](Twins& t, bool odd) {
          t.model.train_step(toy_batch(8), [&](const Batch& b) {
            at::Tensor loss = t.spread.loss(b);
            if (odd) throw std::out_of_range("no such token");
            if (others_read) loss.item<double>();
            return loss;
          });
        },
        HasSubstr("rank 1: in the step function on microbatch 0, in or after module 'l3': no such token"));
  }
}

TEST(Agreement, DifferentCalls) {
  const auto against_a_step = [](const std::function<void(Twins&)>& call, const std::string& name) {
    expect_error_everywhere(
        [&](Twins& t, bool odd) { odd ? call(t) : void(t.model.train_step(toy_batch(8), t.spread.loss)); },
        HasSubstr(absl::StrCat("rank 1 called ", name, ", but rank 0 called train_step")));
  };
  against_a_step([](Twins& t) { t.model.eval_step(toy_batch(8), t.spread.loss); }, "eval_step");
  against_a_step([](Twins& t) { t.model.gather_state(); }, "gather_state");
  against_a_step([](Twins& t) { t.model.clip_grad_norm(1); }, "clip_grad_norm");
  against_a_step([](Twins&) { World::join().barrier(); }, "World::barrier");
  against_a_step([](Twins& t) { t.model.run([] { return NamedTensors(); }); }, "run");
}

TEST(Agreement, DifferentArguments) {
  expect_error_everywhere([](Twins& t, bool odd) { t.model.clip_grad_norm(odd ? 2 : 1); }, HasSubstr("max_norm 2"));
  expect_error_everywhere(
      [](Twins& t, bool odd) {
        torch::optim::SGD optimizer(t.spread.module->parameters(), odd ? 0.2 : 0.1);
        t.model.update(optimizer);
      },
      HasSubstr("learning rates"));
  expect_error_everywhere([](Twins& t, bool odd) { t.model.gather_replicas(at::zeros({2, odd ? 3 : 4})); },
                          HasSubstr("Only axis 0 may differ"));
}

TEST(Agreement, DifferentConfigs) {
  expect_error_everywhere([](Twins&, bool odd) { Twins(toy(toy_loss), odd ? "microbatches=8" : "microbatches=4"); },
                          AllOf(HasSubstr("different configs"), ::testing::ContainsRegex("microbatches.{1,2}8")));
  expect_error_everywhere([](Twins&, bool odd) { Twins(toy(toy_loss), odd ? "partitions=3" : "microbatches=4"); },
                          HasSubstr("partitions"));
}

TEST(Agreement, TheRankThatThrewKeepsItsOwnException) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  std::exception_ptr innermost = nullptr;
  try {
    twins.model.train_step(toy_batch(8), [](const Batch&) -> at::Tensor { throw std::out_of_range("mine"); });
  } catch (const Error& error) {
    innermost = dynamic_cast<const std::nested_exception&>(error).nested_ptr();
  }
  EXPECT_THROW(std::rethrow_exception(innermost), std::out_of_range);
}

}  // namespace
}  // namespace pipewright::testing

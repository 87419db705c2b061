// layout=auto, in real processes.
#include <absl/strings/str_cat.h>

#include "tests/engine/shared_folder.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

int ranks() { return World::join().size(); }

// With these, the planner has no choice but replicas.
std::string replicated(const std::string& more = "") {
  return "layout=auto,partitions=1,tensor_parallel_degree=1," + more;
}

TEST(AutoLayout, TrainsAsOneProcessWhateverIsSet) {
  for (const std::string& config :
       {std::string("layout=auto"), std::string("layout=auto,ddp=false,microbatches=2"), replicated(),
        replicated("shard_optimizer_state=true"), absl::StrCat("layout=auto,sharded_data_parallel_degree=", ranks()),
        absl::StrCat("layout=auto,tensor_parallel_degree=", ranks())}) {
    SCOPED_TRACE(config);
    Twins twins(toy(toy_loss), config);
    for (const int rows : {8, 11, 1}) {
      twins.expect_same_step(toy_batch(rows, rows));
      twins.expect_same_update();
    }
  }
}

TEST(AutoLayout, TheProgramSeesOneReplicaAndGetsAllRows) {
  Twins twins(toy(toy_loss), replicated());
  const auto step = [&](const Batch& b) { return StepOutput{twins.spread.loss(b), {}, {{"x", b.at("x") * 2}}}; };
  for (const int rows : {9, 1}) {
    const Batch batch = toy_batch(rows);
    EXPECT_TRUE(twins.model.eval_step(batch, step).concat("x").cpu().equal(batch.at("x") * 2));
  }
  EXPECT_THAT(twins.model.plan().to_string(), HasSubstr(absl::StrCat(" x ", ranks(), " replica")));
  EXPECT_EQ(twins.model.replicas(), 1);
  EXPECT_EQ(twins.model.gather_replicas(at::ones({3})).size(0), 3);
  twins.expect_same_step(toy_batch(9));
}

TEST(AutoLayout, DealsOutGivenMicrobatches) {
  Twins twins(toy(toy_loss), replicated());
  const Batch batch = toy_batch(9);
  Microbatches<Batch> parts;
  for (int i = 0; i < 3; ++i) parts.items.push_back(slice_batch(batch, Slice(i, 3)));
  twins.expect_as_plain(twins.plain.loss(batch), twins.model.train_step(parts, twins.spread.loss).loss());
}

TEST(AutoLayout, DoesNotCutABatchWhoseRowsMixInsideTheModel) {
  const auto loss = [](Toy& net, const Batch& batch) {
    const at::Tensor x = at::batch_norm(net.through(0, 2, batch.at("x")), {}, {}, {}, {}, true, 0, 1e-5, false);
    return at::cross_entropy_loss(net.through(2, 4, x), batch.at("y"));
  };
  Twins twins(toy(loss), "layout=auto");
  twins.expect_same_step(toy_batch(4096));
}

TEST(AutoLayout, DoesNotCutABatchWhoseOutputsMixRows) {
  const auto centred = [](Toy& net, const Batch& batch) {
    const at::Tensor x = net.through(0, 2, batch.at("x"));
    return net.through(2, 4, x - x.mean(0));
  };
  const JoinedLoss loss = [](const NamedTensors& outputs) { return outputs.at("z").square().mean(); };
  const Batch batch = toy_batch(4096);
  Twins trained(toy(centred), "layout=auto");
  const auto step_of = [](Twins& twins) {
    return [&](const Batch& b) { return StepOutput{.tensors = {{"z", twins.spread.loss(b)}}}; };
  };
  trained.expect_as_plain(loss({{"z", trained.plain.loss(batch)}}),
                          trained.model.train_step(batch, step_of(trained), {.loss = loss}).loss());
  Twins evaluated(toy(centred), "layout=auto");
  EXPECT_EQ(difference({{"z", evaluated.model.eval_step(batch, step_of(evaluated)).concat("z")}},
                       {{"z", evaluated.plain.loss(batch)}}),
            "");
}

TEST(AutoLayout, KeepsALossThatComparesRowsInOnePipeline) {
  const auto loss = [](Toy& net, const Batch& batch) {
    const at::Tensor x = net.through(0, 4, batch.at("x"));
    return at::cross_entropy_loss(x.mm(x.t()), at::arange(x.size(0), at::kLong));
  };
  Twins twins(toy(loss), "layout=auto");
  twins.expect_same_step(toy_batch(512));
}

TEST(AutoLayout, RanksWithDifferentBatchesAreRefusedAndCanGoOn) {
  if (ranks() == 1) GTEST_SKIP();
  Twins twins(toy(toy_loss), replicated());
  EXPECT_NE(error_of([&] { twins.model.train_step(toy_batch(8, World::join().rank()), twins.spread.loss); }), "");
  twins.expect_same_step(toy_batch(8));
}

TEST(AutoLayout, SaysWhenNothingFits) {
  Twins twins(toy(toy_loss), "layout=auto,memory_limit=100");
  EXPECT_THAT(error_of([&] { twins.model.train_step(toy_batch(8), twins.spread.loss); }),
              HasSubstr("no plan fits in 100 B"));
}

TEST(AutoLayout, ResumesWithTheLayoutThatWasChosen) {
  const SharedFolder folder;
  const std::string config = absl::StrCat("layout=auto,sharded_data_parallel_degree=", ranks());
  Twins first(toy(toy_loss), config);
  Twins second(toy(toy_loss), config);
  torch::optim::Adam theirs(second.plain.module->parameters(), torch::optim::AdamOptions(0.01).eps(1e-4));
  for (Twins* twins : {&first, &second}) {
    torch::optim::Adam ours(twins->spread.module->parameters(), torch::optim::AdamOptions(0.01).eps(1e-4));
    if (twins == &second) {
      EXPECT_THAT(second.model.resume(folder / "run", {ours}).value().user_data, ElementsAre("here"));
      EXPECT_EQ(second.model.plan().to_string(), first.model.plan().to_string());
    }
    twins->model.train_step(toy_batch(8), twins->spread.loss);
    twins->model.update(ours);
    twins->model.save_checkpoint(folder / "run", {ours}, {"here"});
    second.plain.loss(toy_batch(8)).backward();
    theirs.step();
    theirs.zero_grad();
  }
  second.expect_same_state();
}

TEST(AutoLayout, RefusesSettingsThatLeaveItNoChoiceOrNoMeaning) {
  const auto refusal = [](const std::string& config) {
    return error_of([&] { const Twins twins(toy(toy_loss), config); });
  };
  EXPECT_THAT(refusal("layout=auto,plan_file=plan.txtpb"), HasSubstr("nothing to choose"));
  EXPECT_THAT(refusal("layout=auto,assign=l0:0"), HasSubstr("needs `partitions`"));
  EXPECT_THAT(refusal("layout=auto,tensor_parallel_degree=7"), HasSubstr("does not divide"));
  EXPECT_THAT(refusal("hardware=h100,device=cpu"), HasSubstr("is the profile of a GPU"));
}

}  // namespace
}  // namespace pipewright::testing

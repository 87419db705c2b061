// Tensor parallelism, sharded weights, recomputation by region and offloading, against plain LibTorch.
#include <absl/strings/str_cat.h>

#include "engine/memory/allocator.h"
#include "models/gpt2.h"
#include "tests/engine/gpu_fixture.h"
#include "tracer/interception.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;
namespace nn = torch::nn;

constexpr const char* kSplit = "tensor_parallel_degree=2";
constexpr const char* kSharded = "sharded_data_parallel_degree=2";

std::string with_pipeline(const char* degree, const std::string& more = "") {
  return absl::StrCat(degree, ",partitions=", World::join().size() / 2, ",", more);
}

class Parallel : public ::testing::Test {
 protected:
  void SetUp() override {
    if (World::join().size() == 1) GTEST_SKIP();
  }
};

int64_t local_bytes(const DistributedModel& model) {
  size_t bytes = 0;
  for (const auto& [name, tensor] : model.local_parameters()) bytes += tensor.storage().nbytes();
  return static_cast<int64_t>(bytes);
}

TEST_F(Parallel, ShardingReplicasMayRunDifferentGraphsOrNone) {
  // The second replica takes the layers backwards and leaves one out, and reads an activation on the way.
  const auto loss_of = [](Toy& net, const Batch& b) {
    if (!b.at("flag").all().item<bool>()) return toy_loss(net, b);
    at::Tensor h = net.layer(3, b.at("x"));
    if (h.abs().sum().item<double>() > 0) h = net.layer(0, net.layer(2, h).tanh());
    return at::cross_entropy_loss(h, b.at("y"));
  };
  for (const std::string& schedule : schedules()) {
    SCOPED_TRACE(schedule);
    Twins twins(toy(loss_of), with_pipeline(kSharded, "microbatches=3," + schedule));
    for (const std::array<int64_t, 2> rows : {std::array<int64_t, 2>{6, 2}, {0, 4}, {1, 0}, {2, 5}}) {
      std::vector<Batch> batches;
      at::Tensor expected = at::zeros({});
      for (int replica = 0; replica < 2; ++replica) {
        Batch& batch = batches.emplace_back(toy_batch(rows[replica], replica));
        batch["flag"] = at::full({rows[replica]}, replica, at::kBool);
        if (rows[replica] > 0) expected = expected + twins.plain.loss(batch) * rows[replica] / (rows[0] + rows[1]);
      }
      twins.expect_as_plain(expected, twins.model.train_step(batches[twins.model.replica()], twins.spread.loss).loss());
      twins.expect_same_update();
    }
  }
}

TEST_F(Parallel, AMistakeOnOneShardingReplicaIsAnErrorOnAllAndTheJobGoesOn) {
  Twins twins(toy(toy_loss), with_pipeline(kSharded));
  twins.expect_same_step(toy_batch(4));
  twins.expect_same_update();
  const auto reads_or_fails = [&](const Batch& b) {
    if (World::join().rank() == 0) throw std::runtime_error("only here");
    const at::Tensor loss = twins.spread.loss(b);
    return loss.item<double>() > 0 ? loss : -loss;
  };
  EXPECT_THAT(error_of([&] { twins.model.train_step(toy_batch(4), reads_or_fails); }), HasSubstr("only here"));
  twins.expect_same_step(toy_batch(4));
}

TEST_F(Parallel, ClippingEvaluationAndAnotherPlanSeeTheWholeModel) {
  for (const char* degree : {kSplit, kSharded}) {
    SCOPED_TRACE(degree);
    Twins twins(toy(toy_loss), with_pipeline(degree, "microbatches=2"));
    const auto options = torch::optim::AdagradOptions(0.1).eps(1e-4).initial_accumulator_value(0.5);
    torch::optim::Adagrad ours(twins.spread.module->parameters(), options);
    torch::optim::Adagrad theirs(twins.plain.module->parameters(), options);
    const Batch batch = toy_batch(8);
    const Batch own = slice_batch(batch, twins.model.replica_slice());
    for (int step = 0; step < 3; ++step) {
      EXPECT_NEAR(twins.model.eval_step(own, twins.spread.loss).loss(), twins.plain.loss(batch).item<double>(), 1e-9);
      twins.expect_same_step(batch);
      // The layers in another order get other splits, and move with their gradients and their state.
      auto& net = static_cast<Toy&>(*twins.spread.module);
      const auto shifted = [&](const Batch& b) { return net.layer(0, net.through(1, 4, b.at("x"))).square().mean(); };
      if (step == 1) twins.model.prepare(own, shifted, {ours});
      EXPECT_NEAR(twins.model.clip_grad_norm(0.01), nn::utils::clip_grad_norm_(twins.plain.module->parameters(), 0.01),
                  1e-9);
      twins.model.update(ours);
      theirs.step();
      theirs.zero_grad();
      twins.expect_same_state();
    }
    EXPECT_LT(twins.model.verify(own, twins.spread.loss).error, 1e-9);
    EXPECT_THAT(error_of([&] { DistributedModel(World::join(), twins.spread.module, {}); }), HasSubstr("gather_state"));
  }
}

TEST_F(Parallel, AnOptimizerThatNeedsWholeTensorsIsRefusedBeforeAnythingMoves) {
  struct Muon : torch::optim::SGD {
    using SGD::SGD;
  };
  for (const char* degree : {kSplit, kSharded}) {
    Twins twins(toy(toy_loss), with_pipeline(degree));
    Muon muon(twins.spread.module->parameters(), 0.1);
    const int64_t before = local_bytes(twins.model);
    EXPECT_THAT(error_of([&] { twins.model.prepare(toy_batch(4), twins.spread.loss, {muon}); }),
                AllOf(HasSubstr("Muon"), HasSubstr("parallel_degree cannot split")));
    EXPECT_EQ(local_bytes(twins.model), before);
  }
}

class ParallelInFloat : public InFloat {
 protected:
  void SetUp() override {
    if (World::join().size() == 1) GTEST_SKIP();
  }
};

Subject gpt2(const models::Gpt2Options& options) {
  models::Gpt2 net(options);
  return {net.ptr(), [net](const Batch& b) mutable {
            return at::cross_entropy_loss(net->forward(b.at("ids")).flatten(0, 1), b.at("labels").flatten());
          }};
}

Batch tokens(int64_t rows, int64_t vocabulary) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  Batch batch{{"ids", at::randint(vocabulary, {rows, 8}, generator, at::kLong)},
              {"labels", at::randint(vocabulary, {rows, 8}, generator, at::kLong)}};
  batch["labels"].slice(1, 0, 3).fill_(-100);
  return batch;
}

TEST_F(ParallelInFloat, DropoutDrawsTheSameMasksAtEveryDegree) {
  const auto make = [] {
    return gpt2({.vocabulary = 31, .positions = 8, .width = 16, .layers = 2, .heads = 4, .dropout = 0.3});
  };
  for (const char* rewrites : {"true", "false"}) {
    std::vector<NamedTensors> gradients;
    for (int degree = 1; degree <= World::join().size(); degree *= 2) {
      Twins twins(make, absl::StrCat("seed=1,microbatches=2,rewrites=", rewrites, ",tensor_parallel_degree=", degree));
      twins.model.train_step(tokens(6, 31), twins.spread.loss);
      gradients.push_back(twins.model.gather_gradients());
      EXPECT_EQ(difference(gradients.back(), gradients.front(), 2e-5), "") << degree;
    }
  }
}

TEST_F(ParallelInFloat, AModelWhoseTiedEmbeddingAloneExceedsTheLimitTrains) {
  constexpr int64_t kVocabulary = 20'001;
  const auto make = [] {
    return gpt2({.vocabulary = kVocabulary, .positions = 8, .width = 64, .layers = 1, .heads = 4, .dropout = 0});
  };
  // With its gradient and Adam's state, the embedding takes 19.5 MiB.
  const std::string limit = "memory_limit=14MiB,";
  const Batch batch = tokens(2, kVocabulary);
  Twins whole(make, limit + "ddp=true");
  EXPECT_THAT(error_of([&] { whole.model.train_step(batch, whole.spread.loss); }), HasSubstr("tensor_parallel_degree"));

  Twins twins(make, absl::StrCat(limit, "tensor_parallel_degree=", World::join().size()));
  const double loss = twins.model.train_step(batch, twins.spread.loss).loss();
  const at::Tensor expected = twins.plain.loss(batch);
  expected.backward();
  EXPECT_NEAR(loss, expected.item<double>(), 1e-4);
  EXPECT_EQ(difference(twins.model.gather_gradients(), gradients_of(*twins.plain.module), 2e-5), "");
  EXPECT_THAT(twins.model.plan().to_string(), HasSubstr("Whole: wpe.weight"));
}

// Returns the most bytes that a step of 16 blocks on one rank adds to those at its start.
int64_t peak_of_step(const std::string& config, bool marks_regions) {
  nn::ModuleList blocks;
  for (int i = 0; i < 16; ++i) blocks->push_back(nn::Sequential(nn::Linear(8, 64), nn::GELU(), nn::Linear(64, 8)));
  DistributedModel model(World::join(), blocks.ptr(), parse_config("ddp=true," + config));
  const auto loss = [&](const Batch& b) {
    at::Tensor h = b.at("x");
    for (const auto& block : *blocks) {
      if (marks_regions) enter_region();
      h = h + block->as<nn::Sequential>()->forward(h);
      if (marks_regions) leave_region();
    }
    return h.square().mean();
  };
  const Batch batch{{"x", at::ones({1024, 8})}};
  model.train_step(batch, loss);
  reset_peak_of_cpu_tensors();
  const int64_t before = bytes_in_cpu_tensors();
  model.train_step(batch, loss);
  return peak_of_cpu_tensors() - before;
}

TEST(Regions, HoldOneBlockAtATimeAndThePlannerRecomputesCheapOperatorsFirst) {
  const int64_t all = peak_of_step("recompute=never", false);
  EXPECT_LT(peak_of_step("recompute=always", false), all / 4);
  EXPECT_LT(peak_of_step("recompute=never", true), all / 4);
  // Only the activations are computed again, which are half of what a block keeps.
  const int64_t squeezed = peak_of_step(absl::StrCat("memory_limit=", all * 4 / 5), false);
  EXPECT_THAT(squeezed, ::testing::AllOf(::testing::Gt(all * 2 / 5), ::testing::Lt(all * 3 / 4)));
}

TEST_F(Gpu, OffloadedStateStaysOnTheHostAndChangesNoBit) {
  std::vector<NamedTensors> states;
  for (const char* more :
       {"", ",offload_optimizer=true,offload_activations=true", ",offload_optimizer=true,shard_optimizer_state=true"}) {
    Twins twins(toy(toy_loss), layouts(absl::StrCat("microbatches=2", more)).back());
    torch::optim::AdamW optimizer(twins.spread.module->parameters(), 0.1);
    for (int step = 0; step < 3; ++step) {
      twins.model.train_step(slice_batch(toy_batch(8, step), twins.model.replica_slice()), twins.spread.loss);
      twins.model.update(optimizer);
    }
    for (const auto& [key, state] : optimizer.state())
      EXPECT_EQ(static_cast<const torch::optim::AdamWParamState&>(*state).exp_avg().is_cpu(), *more != '\0');
    states.push_back(twins.model.gather_state());
    EXPECT_EQ(difference(states.back(), states.front(), 0), "");
  }
}

TEST_F(Gpu, OffloadedActivationsComeBackFromTheHost) {
  if (!gpu_is_simulated()) GTEST_SKIP();
  const auto bytes_sent = [](const char* more) {
    Twins twins(toy(toy_loss), absl::StrCat("ddp=true,offload_activations=", more));
    twins.model.train_step(toy_batch(64), twins.spread.loss);
    const int64_t before = bytes_sent_to_simulated_gpu();
    twins.model.train_step(toy_batch(64), twins.spread.loss);
    return bytes_sent_to_simulated_gpu() - before;
  };
  // Each tanh keeps its result, but for the last, which is part of the fused loss.
  EXPECT_GE(bytes_sent("true") - bytes_sent("false"), 3 * 64 * kWidth * 4);
}

}  // namespace
}  // namespace pipewright::testing

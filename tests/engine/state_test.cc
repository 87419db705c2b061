// Buffers, random numbers, carried state, and the life of a plan.
#include <absl/strings/str_cat.h>
#include <malloc.h>

#include "models/lstm_language_model.h"
#include "models/token_loss.h"
#include "models/unet.h"
#include "tests/engine/toy.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;

// The plain model's backward, one microbatch at a time. They must be of one size.
at::Tensor by_microbatch(const Subject& plain, const Batch& batch, int microbatches) {
  at::Tensor loss = at::zeros({});
  for (int i = 0; i < microbatches; ++i)
    loss = loss + plain.loss(slice_batch(batch, Slice(i, microbatches))) / microbatches;
  return loss;
}

Subject unet() {
  models::UNet net(models::UNetOptions{1, kWidth, 2, 2});
  return {net.ptr(), [net](const Batch& b) mutable {
            const at::Tensor side = b.at("x").slice(1, 0, 4);
            return at::cross_entropy_loss(net((side.unsqueeze(1) * side.unsqueeze(2)).unsqueeze(1)).mean({2, 3}),
                                          b.at("y"));
          }};
}

TEST(Buffers, OfBatchNormAreUpdatedOncePerMicrobatch) {
  for (const std::string& schedule : schedules()) {
    const Warnings warnings;
    Twins twins(unet, pipeline("microbatches=4,trace_execution_times=true," + schedule));
    for (int step = 0; step < 2; ++step) {
      const double loss = twins.model.train_step(toy_batch(12, step), twins.spread.loss).loss();
      twins.expect_as_plain(by_microbatch(twins.plain, toy_batch(12, step), 4), loss);
      twins.expect_same_update();
    }
    EXPECT_EQ(warnings.count("batch norm"), 1);
  }
}

TEST(Buffers, OfReplicaZeroAreEveryonesBeforeEvaluation) {
  Twins twins(unet, layouts("microbatches=1").back());
  twins.model.train_step(toy_batch(4, twins.model.replica()), twins.spread.loss);
  twins.plain.loss(toy_batch(4, 0));
  twins.plain.module->eval();
  twins.spread.module->eval();
  EXPECT_NEAR(twins.model.eval_step(toy_batch(4), twins.spread.loss).loss(),
              twins.plain.loss(toy_batch(4)).item<double>(), 1e-9);
}

TEST(Buffers, MayBeReadEarlyAndWrittenLate) {
  const auto loss = [](Toy& net, const Batch& b) {
    net.count += 1;
    const at::Tensor h = net.through(0, 4, b.at("x") + net.total / net.count);
    net.total.slice(0, 1).add_(h.detach().sum(0).slice(0, 1));
    return at::cross_entropy_loss(h, b.at("y"));
  };
  Twins twins(toy(loss), one_layer_each("microbatches=3"));
  for (int step = 0; step < 2; ++step) {
    const double ours = twins.model.train_step(toy_batch(6), twins.spread.loss).loss();
    twins.expect_as_plain(by_microbatch(twins.plain, toy_batch(6), 3), ours);
    twins.expect_same_update();
  }
}

at::Tensor noisy(Toy& net, const Batch& b) {
  at::Tensor h = b.at("x") + at::randn_like(b.at("x"));
  for (int i = 0; i < 4; ++i) h = at::dropout(net.layer(i, h.t().contiguous().t()).t(), 0.3, true).t();
  return at::cross_entropy_loss(h, b.at("y"));
}

TEST(Draws, DoNotDependOnPartitionsScheduleOrPlacement) {
  // Only replica 0 has data, so each layout must give the same two steps.
  const auto train = [](const std::string& config) {
    Twins twins(toy(noisy), config + ",seed=5");
    for (int step = 0; step < 2; ++step) {
      twins.model.train_step(twins.model.replica() == 0 ? std::optional(toy_batch(9)) : std::nullopt,
                             twins.spread.loss);
    }
    return twins.model.gather_gradients();
  };
  const NamedTensors on_one_partition = train("ddp=true,partitions=1,microbatches=3");
  for (const std::string& schedule : schedules()) {
    for (const std::string& config : layouts("microbatches=3,placement_strategy=spread," + schedule)) {
      EXPECT_EQ(difference(train(config), on_one_partition), "") << config;
    }
  }
}

TEST(Draws, DifferBySeedStepReplicaMicrobatchAndOperator) {
  std::vector<at::Tensor> masks;
  for (const char* seed : {"seed=1", "seed=2"}) {
    Twins twins(toy(toy_loss), layouts(absl::StrCat("microbatches=2,", seed)).back());
    for (int step = 0; step < 2; ++step) {
      const StepResult result = twins.model.train_step(toy_batch(2), [&](const Batch& b) {
        const at::Tensor loss = twins.spread.loss(b);
        const auto mask = [&] { return at::dropout(loss.expand({64}), 0.5, true).ne(0); };
        return StepOutput{.loss = loss, .tensors = {{"masks", at::stack({mask(), mask(), at::rand({64}).lt(0.5)})}}};
      });
      masks.push_back(twins.model.gather_replicas(result.concat("masks")));
    }
  }
  const at::Tensor all = at::cat(masks);
  EXPECT_EQ(std::get<0>(at::unique_dim(all, 0)).size(0), all.size(0));
}

TEST(Planning, LeavesTheProgramsRandomNumbersAlone) {
  Twins twins(toy(noisy), pipeline("microbatches=2,trace_execution_times=true"));
  torch::manual_seed(3);
  const at::Tensor expected = at::rand({4});
  torch::manual_seed(3);
  twins.model.train_step(toy_batch(8), twins.spread.loss);
  EXPECT_TRUE(at::equal(at::rand({4}), expected));
}

TEST(Planning, ForEvaluationGivesWayToAPlanForTraining) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  EXPECT_THAT(error_of([&] { twins.model.plan(); }), HasSubstr("no plan yet"));
  const auto backwards = [&](const Batch& b) {
    at::Tensor h = b.at("x");
    for (int i = 3; i >= 0; --i) h = static_cast<Toy&>(*twins.spread.module).layer(i, h);
    return h.mean();
  };
  twins.model.eval_step(toy_batch(8), backwards);
  EXPECT_THAT(twins.model.plan().partitions_of("l3.weight"), ::testing::ElementsAre(0));
  twins.expect_same_step(toy_batch(8));
  EXPECT_THAT(twins.model.plan().partitions_of("l0.weight"), ::testing::ElementsAre(0));
  twins.expect_same_update();
}

TEST(Models, StartFromRankZerosWeights) {
  torch::manual_seed(World::join().rank());
  const auto net = std::make_shared<Toy>();
  const DistributedModel model(World::join(), net, parse_config("microbatches=4"));
  torch::manual_seed(0);
  EXPECT_EQ(difference(state_of(*net), state_of(Toy())), "");
}

TEST(Models, OfDifferentLayoutsShareOneWorld) {
  Twins first(toy(toy_loss), layouts("microbatches=2").front());
  Twins second(unet, layouts("microbatches=1").back());
  second.plain.module->eval();
  second.spread.module->eval();
  for (int step = 0; step < 2; ++step) {
    first.expect_same_step(toy_batch(8, step));
    second.expect_same_step(toy_batch(6, step));
    second.expect_same_update();
    first.expect_same_update();
  }
}

TEST(Results, HoldNoMemoryBeyondTheirOutputs) {
  Twins twins(toy(toy_loss), pipeline("microbatches=2"));
  const Batch batch = toy_batch(4096);
  const auto in_use = [] { return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd); };
  std::vector<StepResult> results;
  int64_t before = 0;
  for (int step = 0; step < 55; ++step) {
    if (step == 5) before = in_use();
    results.push_back(twins.model.train_step(batch, [&](const Batch& b) {
      const at::Tensor h = static_cast<Toy&>(*twins.spread.module).through(0, 4, b.at("x"));
      return StepOutput{.loss = h.mean(), .tensors = {{"first row", h[0]}}};
    }));
  }
  // Fifty times one activation would be 10 MB.
  EXPECT_LT(in_use() - before, 1 << 20);
}

// [seq, batch] ids, and [layers, batch, width] state.
struct Window {
  at::Tensor ids, labels, hidden, cell;

  Window slice(const Slice& s) const { return {s(ids, 1), s(labels, 1), s(hidden, 1), s(cell, 1)}; }
};

TEST(CarriedState, TrainsAnLstmExactlyThoughReplicasEndWithDifferentLengths) {
  const auto make = []() -> Subject {
    models::LstmLanguageModel net(models::LstmOptions{11, 4, 3, 0});
    for (const auto& item : net->named_parameters()) {
      item.value().set_requires_grad(!item.key().starts_with("embedding") && !item.key().starts_with("layers.0"));
    }
    return {net.ptr(), nullptr};
  };
  const auto step = [](const Subject& subject, const Window& w) {
    const auto [logits, state] =
        static_cast<models::LstmLanguageModelImpl&>(*subject.module).forward(w.ids, {w.hidden, w.cell});
    return StepOutput{.loss = models::token_loss(logits, w.labels),
                      .tensors = {{"hidden", state.hidden}, {"cell", state.cell}}};
  };
  Twins twins(make, layouts("microbatches=2").back());
  std::vector<Window> windows(twins.model.replicas());
  Window ours;
  for (int batch = 0; batch < 3; ++batch) {
    at::Tensor sum = at::zeros({});
    int64_t labels = 0;
    for (int replica = 0; Window& window : windows) {
      const int64_t length = batch == 2 && replica == 0 ? 77 : 80;
      const at::Tensor text =
          at::randint(11, {length + 1, 3}, at::detail::createCPUGenerator(2 * batch + replica), at::kLong);
      window.ids = text.slice(0, 0, length);
      window.labels = text.slice(0, 1);
      if (replica++ == twins.model.replica()) ours = {window.ids, window.labels, ours.hidden, ours.cell};
      const StepOutput output = step(twins.plain, window);
      sum = sum + output.loss * window.labels.numel();
      labels += window.labels.numel();
      window.hidden = output.tensors.at("hidden").detach();
      window.cell = output.tensors.at("cell").detach();
    }
    const StepResult result = twins.model.train_step(ours, [&](const Window& w) { return step(twins.spread, w); });
    ours.hidden = result.concat("hidden", 1);
    ours.cell = result.concat("cell", 1);
    twins.expect_as_plain(sum / labels, result.loss());
    twins.expect_same_update();
  }
}

}  // namespace
}  // namespace pipewright::testing

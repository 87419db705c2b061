// The headline promise, on whole models: the loss, every gradient and every update equal the plain model's.
#include <absl/strings/str_cat.h>

#include "models/encoder_decoder.h"
#include "models/gpt2.h"
#include "models/lstm_language_model.h"
#include "models/token_loss.h"
#include "models/unet.h"
#include "tests/engine/twins.h"

namespace pipewright::testing {
namespace {

constexpr int64_t kVocabulary = 37;

// Rows of different lengths, padded to `length`.
Batch token_batch(int64_t rows, int64_t length, int seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  const auto ids = [&] { return at::randint(kVocabulary, {rows, length}, generator, at::kLong); };
  const auto mask = [&] { return at::arange(length).lt(at::randint(1, length + 1, {rows, 1}, generator, at::kLong)); };
  Batch batch{{"source", ids()}, {"source_mask", mask()}, {"target", ids()}, {"target_mask", mask()}};
  batch["labels"] = ids().masked_fill(batch["target_mask"].logical_not(), models::kIgnoredLabel);
  return batch;
}

Subject gpt2() {
  models::Gpt2 net(models::Gpt2Options{kVocabulary, 16, 8, 2, 2, 0});
  return {net.ptr(), [net](const Batch& b) mutable { return models::token_loss(net(b.at("target")), b.at("labels")); }};
}

Subject encoder_decoder() {
  models::EncoderDecoder net(models::EncoderDecoderOptions{kVocabulary, 16, 8, 2, 2, 0});
  return {net.ptr(), [net](const Batch& b) mutable {
            return models::token_loss(net(b.at("source"), b.at("source_mask"), b.at("target"), b.at("target_mask")),
                                      b.at("labels"));
          }};
}

Subject stock_transformer() {
  auto root = std::make_shared<torch::nn::Module>();
  auto embedding = root->register_module("embedding", torch::nn::Embedding(kVocabulary, 8));
  auto core = root->register_module(
      "core", torch::nn::Transformer(torch::nn::TransformerOptions(8, 2, 2, 2).dim_feedforward(16).dropout(0)));
  return {root, [=](const Batch& b) {
            const at::Tensor padding = b.at("source_mask").logical_not();
            const at::Tensor causal =
                torch::nn::TransformerImpl::generate_square_subsequent_mask(b.at("target").size(1));
            const at::Tensor hidden =
                core->forward(embedding->forward(b.at("source").t()), embedding->forward(b.at("target").t()), {},
                              causal, {}, padding, {}, padding);
            return models::token_loss(at::matmul(hidden.transpose(0, 1), embedding->weight.t()), b.at("labels"));
          }};
}

// Batch norm mixes rows while it trains, so here it uses its running statistics.
Subject unet() {
  models::UNet net(models::UNetOptions{1, kVocabulary, 2, 2});
  net->eval();
  return {net.ptr(), [net](const Batch& b) mutable {
            const at::Tensor images = b.at("source").slice(1, 0, 4).to(at::kDouble).sin();
            const at::Tensor logits = net((images.unsqueeze(1) * images.unsqueeze(2)).unsqueeze(1));
            return at::cross_entropy_loss(logits, b.at("target").slice(1, 0, 4).unsqueeze(1).expand({-1, 4, 4}));
          }};
}

Subject lstm() {
  models::LstmLanguageModel net(models::LstmOptions{kVocabulary, 8, 6, 0});
  return {net.ptr(), [net](const Batch& b) mutable {
            return models::token_loss(net->forward(b.at("target").t(), {}).first, b.at("labels").t());
          }};
}

// The two placements differ only with several partitions and several replicas.
std::vector<std::string> placed_layouts(const std::string& more) {
  std::vector<std::string> configs = layouts(more);
  if (World::join().size() >= 4) configs.push_back(configs.back() + ",placement_strategy=spread");
  return configs;
}

void expect_three_equal_steps(Subject (*make)()) {
  for (const std::string& schedule : schedules(2)) {
    for (const std::string& config : placed_layouts("microbatches=3,bucket_cap_mb=0.002," + schedule)) {
      SCOPED_TRACE(config);
      Twins twins(make, config);
      // Adam divides by a gradient's size, so with the usual epsilon it would magnify the rounding of one that is
      // zero.
      const auto options = torch::optim::AdamWOptions(0.01).eps(1e-4);
      torch::optim::AdamW ours(twins.spread.module->parameters(), options);
      torch::optim::AdamW theirs(twins.plain.module->parameters(), options);
      for (int step = 0; step < 3; ++step) {
        twins.expect_same_step(token_batch(8, 5 + step, step));
        twins.model.update(ours);
        theirs.step();
        theirs.zero_grad();
        twins.expect_same_state();
      }
    }
  }
}

TEST(Equality, Gpt2) { expect_three_equal_steps(gpt2); }
TEST(Equality, EncoderDecoder) { expect_three_equal_steps(encoder_decoder); }
TEST(Equality, StockTransformer) { expect_three_equal_steps(stock_transformer); }
TEST(Equality, UNet) { expect_three_equal_steps(unet); }
TEST(Equality, Lstm) { expect_three_equal_steps(lstm); }

TEST(Equality, HoldsHoweverThePlanIsMade) {
  for (const char* more : {"optimize=memory", "memory_weight=0.5", "trace_execution_times=true", "rewrites=false",
                           "active_microbatches=1"}) {
    for (const std::string& config : layouts(absl::StrCat("microbatches=4,", more))) {
      SCOPED_TRACE(config);
      Twins(gpt2, config).expect_same_step(token_batch(8, 6, 0));
    }
  }
}

TEST(Equality, TiedCopiesStayBitIdenticalOverTenAdamSteps) {
  for (const std::string& config : layouts("microbatches=2,pipeline=interleaved")) {
    SCOPED_TRACE(config);
    Twins twins(gpt2, config);
    torch::optim::Adam optimizer(twins.spread.module->parameters(), 0.01);
    const at::Tensor before = twins.model.gather_state().at("wte.weight");
    for (int step = 0; step < 10; ++step) {
      twins.model.train_step(slice_batch(token_batch(8, 6, step), twins.model.replica_slice()), twins.spread.loss);
      twins.model.update(optimizer);
    }
    const int partitions = World::join().size() / twins.model.replicas();
    EXPECT_EQ(twins.model.plan().partitions_of("wte.weight").size(), std::min(partitions, 2));
    const at::Tensor first = twins.model.gather_state().at("wte.weight");
    EXPECT_FALSE(at::equal(first, before));
    const at::Tensor of_replicas = twins.model.gather_replicas(first.unsqueeze(0));
    EXPECT_TRUE(at::equal(of_replicas.select(0, -1), of_replicas[0]));
    if (const NamedTensors local = twins.model.local_parameters(); local.contains("wte.weight")) {
      EXPECT_TRUE(at::equal(local.at("wte.weight").cpu(), first));
    }
  }
}

// Summarisation as SageMaker's users set it up: one padded row at a time, in a struct.
struct Document {
  at::Tensor source, source_mask, target, target_mask, labels;

  Document slice(const Slice& s) const { return {s(source), s(source_mask), s(target), s(target_mask), s(labels)}; }
};

void train_summariser_on_eight_ranks(int accumulated) {
  const World world = World::join();
  Twins twins(encoder_decoder,
              "ddp=True,microbatches=1,optimize=speed,partitions=4,pipeline=interleaved,placement_strategy=spread");
  EXPECT_EQ(twins.model.replica(), world.rank() % 2);
  EXPECT_EQ(twins.model.partition(), world.rank() / 2);

  for (int step = 0; step < 2; ++step) {
    const Batch all = token_batch(2 * accumulated, 9, step);
    for (int i = 0; i < accumulated; ++i) {
      Batch row = slice_batch(all, Slice(2 * i + twins.model.replica(), 2 * accumulated));
      const Document document{row["source"], row["source_mask"], row["target"], row["target_mask"], row["labels"]};
      const auto loss = [&](const Document& d) {
        EXPECT_EQ(d.source.sizes(), at::IntArrayRef({1, 9}));
        return twins.spread.loss({{"source", d.source},
                                  {"source_mask", d.source_mask},
                                  {"target", d.target},
                                  {"target_mask", d.target_mask},
                                  {"labels", d.labels}});
      };
      twins.model.train_step(document, loss, {.accumulate = i + 1 < accumulated});
    }
    twins.plain.loss(all).backward();
    twins.expect_same_gradients();
    twins.expect_same_update();
  }
}

TEST(EightRanks, TrainOnBatchesOfOneRow) { train_summariser_on_eight_ranks(1); }
TEST(EightRanks, AccumulateFourBatchesOfOneRow) { train_summariser_on_eight_ranks(4); }

}  // namespace
}  // namespace pipewright::testing

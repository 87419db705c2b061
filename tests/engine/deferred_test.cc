#include "models/gpt2.h"
#include "models/lstm_language_model.h"
#include "models/token_loss.h"
#include "models/unet.h"
#include "tests/engine/shared_folder.h"
#include "tests/engine/twins.h"

namespace pipewright::testing {
namespace {

using ::testing::HasSubstr;
namespace nn = torch::nn;

constexpr int64_t kWide = 128;  // a square of this side is large enough to be deferred

// Each rank has a seed of its own, and rank 0's must win.
template <class Make>
void expect_as_built_plainly(Make make) {
  torch::manual_seed(0);
  const auto plain = make();
  const at::Tensor next_draw = at::rand({3});
  torch::manual_seed(World::join().rank());
  const auto net = deferred(make);
  EXPECT_EQ(at::equal(at::rand({3}), next_draw), World::join().rank() == 0);
  EXPECT_TRUE(std::ranges::any_of(net->parameters(), [](const at::Tensor& p) { return p.storage().nbytes() == 0; }));
  DistributedModel model(World::join(), net, parse_config(pipeline("")));
  EXPECT_EQ(difference(model.gather_state(), state_of(*plain), 0), "");
}

TEST(Deferred, StockModulesGetTheValuesOfOrdinaryConstruction) {
  expect_as_built_plainly(
      [] { return nn::Transformer(nn::TransformerOptions(kWide, 2, 2, 2).dim_feedforward(kWide)).ptr(); });
  expect_as_built_plainly([] { return nn::Embedding(nn::EmbeddingOptions(kWide, kWide).padding_idx(3)).ptr(); });
  expect_as_built_plainly([] { return models::UNet(models::UNetOptions{1, 2, 16, 2}).ptr(); });
  expect_as_built_plainly([] { return models::LstmLanguageModel(models::LstmOptions{kWide, kWide, 2, 0}).ptr(); });
}

TEST(Deferred, FollowsViewsCopiesCastsReadsAndOwnGenerators) {
  expect_as_built_plainly([] {
    const at::NoGradGuard no_grad;
    auto net = std::make_shared<nn::Module>();
    const at::Tensor a = net->register_parameter("a", torch::empty({kWide, kWide}));
    nn::init::orthogonal_(a);
    const at::Tensor b = net->register_parameter("b", a.t().clone());
    a.slice(0, 0, 5).uniform_(-1, 1, at::detail::createCPUGenerator(9));
    b.div_(a.abs().max().item<double>() > 0 ? 2 : 3);
    net->register_parameter("frozen", torch::randn({kWide, kWide}) * torch::rand({kWide}), /*requires_grad=*/false);
    net->register_buffer("mask", torch::ones({kWide, kWide}).tril());
    net->register_module("linear", nn::Linear(kWide, kWide));
    net->to(at::kFloat);
    return net;
  });
}

Subject gpt2() {
  models::Gpt2 net(models::Gpt2Options{200, 8, kWide, 2, 2, 0});
  return {net.ptr(),
          [net](const Batch& b) mutable { return models::token_loss(net(b.at("ids")), b.at("ids").flip(1)); }};
}

TEST(Deferred, TrainsAsThePlainModelAndFillsOnlyItsOwn) {
  for (const std::string& config : layouts("microbatches=2")) {
    int made = 0;
    Twins twins([&] { return made++ == 0 ? gpt2() : deferred(gpt2); }, config);
    const Batch batch{{"ids", at::arange(32, at::kLong).view({4, 8})}};
    twins.model.eval_step(batch, twins.spread.loss);
    twins.expect_same_step(batch);
    twins.expect_same_update();
    for (const auto& item : twins.spread.module->named_parameters()) {
      EXPECT_EQ(item.value().storage().nbytes() > 0,
                std::ranges::count(twins.model.plan().partitions_of(item.key()), twins.model.partition()) > 0)
          << item.key();
    }
  }
}

TEST(Deferred, TakesLoadedWeightsWithoutReadingThemBeforeThePlan) {
  const SharedFolder folder;
  Twins twins(gpt2, pipeline(""));
  twins.model.save_weights(folder / "model.safetensors");
  const Subject subject = deferred(gpt2);
  DistributedModel model(World::join(), subject.module, parse_config(pipeline("")));
  model.load_weights(folder / "");
  EXPECT_EQ(subject.module->named_parameters()["wte.weight"].storage().nbytes(), 0);
  const Batch batch{{"ids", at::arange(32, at::kLong).view({4, 8})}};
  const NamedTensors outputs = model.run([&] { return NamedTensors{{"loss", subject.loss(batch)}}; });
  const auto expected = twins.plain.loss(batch).item<double>();
  EXPECT_NEAR(outputs.at("loss").item<double>(), expected, 1e-9);
  EXPECT_NEAR(model.train_step(batch, subject.loss).loss(), expected, 1e-9);
}

TEST(Deferred, UseBeforeThePlanIsAnErrorNotACrash) {
  nn::Linear net = deferred([] { return nn::Linear(kWide, kWide); });
  EXPECT_THAT(error_of([&] { net(at::ones({kWide})); }), HasSubstr("it is deferred"));
  EXPECT_THAT([&] { return net->weight.data_ptr(); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("it is deferred")));
  EXPECT_THAT(error_of([] { deferred([] { return deferred([] { return 0; }); }); }), HasSubstr("inside another"));
}

}  // namespace
}  // namespace pipewright::testing

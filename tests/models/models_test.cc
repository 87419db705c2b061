#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <cmath>
#include <string>

#include "models/encoder_decoder.h"
#include "models/gpt2.h"
#include "models/lstm_language_model.h"
#include "models/token_loss.h"
#include "models/unet.h"

namespace pipewright::models {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::ThrowsMessage;

constexpr int64_t kVocabulary = 11;
constexpr Gpt2Options kGpt2{kVocabulary, /*positions=*/8, /*width=*/12, /*layers=*/2, /*heads=*/3, /*dropout=*/0.1};
constexpr EncoderDecoderOptions kEncoderDecoder{kVocabulary, 8, 12, 2, 3, 0.1};

// In double precision, with dropout off.
template <class Net, class Options>
Net make(const Options& options) {
  torch::manual_seed(0);
  Net net(options);
  net->to(torch::kDouble);
  net->eval();
  return net;
}

at::Tensor random_ids(at::IntArrayRef shape) { return torch::randint(kVocabulary, shape, torch::kLong); }
at::Tensor all_real(const at::Tensor& ids) { return torch::ones_like(ids, torch::kBool); }
bool same(const at::Tensor& a, const at::Tensor& b) { return torch::allclose(a, b, /*rtol=*/0, /*atol=*/1e-12); }

at::Tensor with_other_token_at(const at::Tensor& ids, int64_t position) {
  at::Tensor changed = ids.clone();
  changed.select(1, position).add_(1).remainder_(kVocabulary);
  return changed;
}

void expect_every_parameter_learns(const torch::nn::Module& net, const at::Tensor& loss) {
  loss.backward();
  for (const auto& parameter : net.named_parameters()) {
    ASSERT_TRUE(parameter->grad().defined()) << parameter.key();
    EXPECT_GT(parameter->grad().abs().max().item<double>(), 1e-12) << parameter.key();
  }
}

TEST(TokenLoss, AveragesOverTheLabelsThatAreNotIgnored) {
  const at::Tensor logits = torch::tensor({{{0.25, 0.75}, {0.9, 0.1}, {0.5, 0.5}}}, torch::kDouble).log();
  const at::Tensor labels = torch::tensor({{0, -100, 1}});
  EXPECT_NEAR(token_loss(logits, labels).item<double>(), (std::log(4) + std::log(2)) / 2, 1e-12);
}

TEST(Gpt2, SeesOnlyEarlierTokens) {
  auto net = make<Gpt2>(kGpt2);
  const at::Tensor ids = random_ids({2, 6});
  const at::Tensor before = net(ids);
  const at::Tensor after = net(with_other_token_at(ids, 3));
  EXPECT_THAT(before.sizes(), ElementsAre(2, 6, kVocabulary));
  EXPECT_TRUE(same(before.slice(1, 0, 3), after.slice(1, 0, 3)));
  EXPECT_FALSE(same(before.slice(1, 4), after.slice(1, 4)));
}

TEST(Gpt2, StartsNearAUniformGuessAndTrainsEveryParameter) {
  auto net = make<Gpt2>(kGpt2);
  const at::Tensor loss = token_loss(net(random_ids({4, 8})), random_ids({4, 8}));
  EXPECT_NEAR(loss.item<double>(), std::log(kVocabulary), 0.1);
  expect_every_parameter_learns(*net, loss);
}

TEST(Gpt2, DropsOutOnlyInTraining) {
  auto net = make<Gpt2>(kGpt2);
  const at::Tensor ids = random_ids({2, 6});
  EXPECT_TRUE(same(net(ids), net(ids)));
  net->train();
  EXPECT_FALSE(same(net(ids), net(ids)));
}

TEST(Gpt2, HasThePublishedNamesAndSize) {
  const Gpt2 net(gpt2_preset("gpt2").value());
  int64_t size = 0;
  for (const at::Tensor& parameter : net->parameters()) size += parameter.numel();
  EXPECT_EQ(size, 124'439'808);
  EXPECT_THAT(net->named_parameters().keys(),
              IsSupersetOf({"wte.weight", "wpe.weight", "h.0.ln_1.weight", "h.0.attn.c_attn.bias",
                            "h.11.mlp.c_fc.weight", "ln_f.bias"}));
}

TEST(Gpt2, FindsPresetsByTheirListedNames) {
  EXPECT_THAT(gpt2_preset_names(), ElementsAre("gpt2-tiny", "gpt2", "gpt2-medium", "gpt2-large"));
  EXPECT_EQ(gpt2_preset("gpt2-tiny").value().vocabulary, 256);
  EXPECT_FALSE(gpt2_preset("gpt3").has_value());
}

TEST(Gpt2, RefusesASequenceLongerThanItsPositions) {
  auto net = make<Gpt2>(kGpt2);
  EXPECT_THAT([&] { net(random_ids({1, 9})); }, ThrowsMessage<c10::Error>(HasSubstr("seq at most 8")));
}

TEST(EncoderDecoder, IgnoresPadding) {
  auto net = make<EncoderDecoder>(kEncoderDecoder);
  const at::Tensor source = random_ids({2, 7});
  const at::Tensor target = random_ids({2, 5});
  const at::Tensor source_mask = torch::arange(7).lt(4).expand({2, 7});
  const at::Tensor target_mask = torch::arange(5).ne(1).expand({2, 5});
  const at::Tensor padded = net(source, source_mask, target, target_mask);

  const at::Tensor short_source = source.slice(1, 0, 4);
  const at::Tensor other = net(short_source, all_real(short_source), with_other_token_at(target, 1), target_mask);
  EXPECT_TRUE(same(padded.slice(1, 2), other.slice(1, 2)));
}

TEST(EncoderDecoder, SeesTheWholeSourceAndOnlyEarlierTargets) {
  auto net = make<EncoderDecoder>(kEncoderDecoder);
  const auto logits = [&](const at::Tensor& source, const at::Tensor& target) {
    return net(source, all_real(source), target, all_real(target));
  };
  const at::Tensor source = random_ids({2, 7});
  const at::Tensor target = random_ids({2, 5});
  const at::Tensor before = logits(source, target);
  EXPECT_TRUE(same(before.slice(1, 0, 3), logits(source, with_other_token_at(target, 3)).slice(1, 0, 3)));
  EXPECT_FALSE(same(before.select(1, 0), logits(with_other_token_at(source, 6), target).select(1, 0)));
  expect_every_parameter_learns(*net, token_loss(before, random_ids({2, 5})));
}

TEST(UNet, LabelsEveryPixelOfAnOddSizedImage) {
  auto net = make<UNet>(UNetOptions{.channels = 3, .classes = 5, .width = 4, .depth = 2});
  net->train();
  const at::Tensor logits = net(torch::randn({2, 3, 11, 14}, torch::kDouble));
  EXPECT_THAT(logits.sizes(), ElementsAre(2, 5, 11, 14));
  expect_every_parameter_learns(*net, logits.square().mean());
}

TEST(LstmLanguageModel, CarriedStateJoinsTwoHalvesOfASequence) {
  auto net = make<LstmLanguageModel>(LstmOptions{.vocabulary = kVocabulary, .width = 6, .layers = 3, .dropout = 0.1});
  const at::Tensor ids = random_ids({8, 2});
  const auto [whole, whole_state] = net(ids, LstmState{});
  const auto [first, middle_state] = net(ids.slice(0, 0, 5), LstmState{});
  const auto [second, final_state] = net(ids.slice(0, 5), middle_state);

  EXPECT_THAT(final_state.hidden.sizes(), ElementsAre(3, 2, 6));
  EXPECT_TRUE(same(whole, torch::cat({first, second})));
  EXPECT_TRUE(same(whole_state.cell, final_state.cell));
  expect_every_parameter_learns(*net, token_loss(whole, random_ids({8, 2})));
}

}  // namespace
}  // namespace pipewright::models

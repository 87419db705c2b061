// Kernels skip the rows that cannot affect a step, and the gradients stay those of plain LibTorch.
#include <absl/strings/str_cat.h>

#include <random>

#include "ir/kernel.h"
#include "ir/live_rows.h"
#include "passes/pipeline.h"
#include "tests/engine/gpu_fixture.h"
#include "tests/tracer/tracer.h"

namespace pipewright::testing {
namespace {

using ::testing::ElementsAre;

class DeadRows : public InFloat {};

at::Tensor attend(const at::Tensor& query, const at::Tensor& x, const at::Tensor& mask, bool is_causal) {
  const auto heads = [](const at::Tensor& rows) { return rows.unflatten(2, {2, kWidth / 2}).transpose(1, 2); };
  const std::optional<at::Tensor> given = mask.defined() ? std::optional(mask) : std::nullopt;
  return at::scaled_dot_product_attention(heads(query), heads(x), heads(x * 0.5), given, 0, is_causal)
      .transpose(1, 2)
      .flatten(2);
}

at::Tensor token_loss(const at::Tensor& logits, const at::Tensor& labels) {
  return at::cross_entropy_loss(logits.flatten(0, 1), labels.flatten());
}

// Returns how many rows each matrix product computes, in order. There are two rows of eight tokens.
std::vector<int64_t> rows_computed(const std::function<at::Tensor(Toy&, const at::Tensor&)>& loss) {
  Toy net;
  const Recording recording = Tracer(net).record([&] { return loss(net, at::ones({2, 8, kWidth})); });
  const Graph graph = run_passes(
      recording.graph, {rules_of(parse_config("rewrites=true,skip_rewrites=attention+activation").message())});
  const auto live = graph.liveness->find(graph, recording.known).lists;
  std::vector<int64_t> counts;
  for (const Node& node : graph.nodes) {
    for (const ValueId value : node.kernel ? node.kernel->live_rows_of : ValueIds())
      counts.push_back(live.contains(value) ? live.at(value).numel() : graph.type(value).numel() / kWidth);
  }
  return counts;
}

TEST_F(DeadRows, FollowFromLabelsMasksAndSlices) {
  // The rows have 5 and 3 tokens, and labels on the last two of those.
  const at::Tensor position = at::arange(8, at::kLong);
  const at::Tensor length = at::tensor({5, 3}, at::kLong).unsqueeze(1);
  const at::Tensor labels = at::where((position < length) & (position >= length - 2), 1, -100);
  const at::Tensor shown = (position < length).view({2, 1, 1, 8});
  const auto with_attention = [&](const at::Tensor& mask, bool is_causal) {
    return rows_computed([&](Toy& net, const at::Tensor& x) {
      const at::Tensor h = attend(net.layer(0, x), net.layer(1, x), mask, is_causal);
      return token_loss(net.layer(3, net.layer(2, h * (h.square().mean(-1, true) + 1e-6).rsqrt())), labels);
    });
  };
  EXPECT_THAT(with_attention(shown, false), ::testing::UnorderedElementsAre(4, 8, 4, 4));
  EXPECT_THAT(with_attention(at::where(shown, 0, -1e30), false), ::testing::UnorderedElementsAre(4, 8, 4, 4));
  EXPECT_THAT(with_attention({}, true), ::testing::UnorderedElementsAre(4, 8, 4, 4));
  EXPECT_THAT(with_attention({}, false), ::testing::UnorderedElementsAre(4, 16, 4, 4));
  EXPECT_THAT(with_attention(at::where(shown, 0, -10.0), false), ::testing::UnorderedElementsAre(4, 16, 4, 4));

  using T = const at::Tensor&;
  EXPECT_THAT(rows_computed([](Toy& net, T x) { return net.layer(0, x).select(1, 0).sum(); }), ElementsAre(2));
  EXPECT_THAT(rows_computed([](Toy& net, T x) { return net.layer(0, x).slice(1, 2, 5).sum(); }), ElementsAre(6));
  EXPECT_THAT(rows_computed([&](Toy& net, T x) { return net.layer(0, x).index({labels.gt(0)}).sum(); }),
              ElementsAre(4));
  EXPECT_THAT(rows_computed([&](Toy& net, T x) { return (net.layer(0, x).sum(2) * labels.gt(0)).sum(); }),
              ElementsAre(4));

  // What could make a NaN of a dead row needs the true one, and so does what mixes tokens.
  const auto through = [&](at::Tensor (*middle)(T)) {
    return rows_computed([&](Toy& net, T x) { return token_loss(net.layer(1, middle(net.layer(0, x))), labels); });
  };
  EXPECT_THAT(through([](T h) { return h * h.square().mean(-1, true).rsqrt(); }), ElementsAre(16, 4));
  EXPECT_THAT(through([](T h) { return h - h.mean(1, true); }), ElementsAre(16, 4));
  EXPECT_THAT(through([](T h) { return h.roll(1, 1); }), ElementsAre(16, 4));
}

TEST_F(DeadRows, AMaskIsCausalOrNothingIfItIsSoForTheLiveQueries) {
  const at::Tensor position = at::arange(8, at::kLong);
  const at::Tensor causal = position.unsqueeze(1).ge(position);
  const at::Tensor real = position.lt(at::tensor({5, 3}, at::kLong).unsqueeze(1));
  const auto form_of = [&](const at::Tensor& mask, const at::Tensor& labelled) {
    Toy net;
    const Recording recording = Tracer(net).record([&] {
      const at::Tensor x = net.layer(0, at::ones({2, 8, kWidth}));
      return token_loss(attend(x, x, mask, false), at::where(labelled, 1, -100));
    });
    const Graph graph = run_passes(recording.graph, {rules_of(parse_config("rewrites=true,device=gpu").message())});
    const auto forms = graph.liveness->find(graph, recording.known).mask_forms;
    EXPECT_EQ(forms.size(), 1);
    return forms.begin()->second;
  };
  const at::Tensor padded = causal & real.view({2, 1, 1, 8});
  const at::Tensor all = at::ones_like(real);
  EXPECT_EQ(form_of(padded, real), MaskForm::kCausal);
  EXPECT_EQ(form_of(at::where(padded, 0, -1e30), real), MaskForm::kCausal);
  EXPECT_EQ(form_of(causal, all), MaskForm::kCausal);
  EXPECT_EQ(form_of(at::zeros({2, 1, 1, 8}), all), MaskForm::kShowsAll);

  EXPECT_EQ(form_of(padded, all), MaskForm::kGeneral);
  EXPECT_EQ(form_of(at::where(padded, 0, -100.0), real), MaskForm::kGeneral);
  EXPECT_EQ(form_of(at::where(padded, position * 0.1, -1e30), real), MaskForm::kGeneral);
  EXPECT_EQ(form_of(causal & real.flip(1).view({2, 1, 1, 8}), real.flip(1)), MaskForm::kGeneral);
  EXPECT_EQ(form_of(real.view({2, 1, 1, 8}), real), MaskForm::kGeneral);
}

// As a byte, the ignored label -100 would be 156.
TEST_F(DeadRows, LabelsInBytesAreAllLive) {
  const ToyLoss loss = [](Toy& net, const Batch& b) {
    return at::cross_entropy_loss(net.through(0, 4, b.at("x")).repeat({1, 30}), b.at("y"));
  };
  Batch batch = toy_batch(8);
  batch["y"] = batch["y"].to(at::kByte).index_fill(0, at::arange(3), 156);
  Twins twins(toy(loss), one_layer_each("microbatches=2"));
  twins.model.train_step(batch, twins.spread.loss);
  twins.plain.loss(batch).backward();
  EXPECT_EQ(difference(twins.model.gather_gradients(), gradients_of(*twins.plain.module), 1e-5), "");
}

TEST_F(DeadRows, ProjectionsThatShareOneOfTheirCastsGetTheRowsOfAll) {
  const ToyLoss loss = [](Toy& net, const Batch& b) {
    const at::Tensor h = net.layer(0, b.at("x")).tanh() - 2;
    const auto project = [&](int layer) {
      return at::linear(h.to(at::kBFloat16), net.layers[layer]->weight.to(at::kBFloat16));
    };
    const at::Tensor queries = project(1);
    const at::Tensor keys = project(2);
    return queries.select(1, 0).to(at::kFloat).mean() + keys.to(at::kFloat).mean();
  };
  const Batch batch{{"x", at::ones({2, 8, kWidth})}};
  Twins twins(toy(loss), "ddp=true");
  twins.model.train_step(batch, twins.spread.loss);
  twins.plain.loss(batch).backward();
  EXPECT_EQ(difference(twins.model.gather_gradients(), gradients_of(*twins.plain.module), 1e-2), "");
}

using Layer = at::Tensor (*)(Toy& net, const at::Tensor& h, const Batch& b);
using T = const at::Tensor&;
using B = const Batch&;

at::Tensor padding_of(B b) { return b.at("real").unsqueeze(1).unsqueeze(1); }
at::Tensor distances(T h) { return at::arange(h.size(1)).unsqueeze(1) - at::arange(h.size(1)); }
// Each token sees itself, so that plain LibTorch has no NaN.
at::Tensor or_self(T mask, T h) { return mask | distances(h).eq(0); }

constexpr Layer kLayers[] = {
    [](Toy& net, T h, B) { return h + net.layer(1, at::gelu(net.layer(2, h))); },
    [](Toy& net, T h, B) { return h * (h.pow(2).mean(-1, true) + 1e-6).rsqrt() * net.layers[1]->bias; },
    [](Toy& net, T h, B) { return at::layer_norm(h, {kWidth}, net.layers[1]->bias, net.layers[2]->bias); },
    [](Toy& net, T h, B) { return h + attend(net.layer(1, h), net.layer(2, h), {}, true); },
    [](Toy& net, T h, B b) { return h + attend(net.layer(1, h), net.layer(2, h), padding_of(b), false); },
    [](Toy& net, T h, B b) {
      return attend(net.layer(2, h), net.layer(1, h), or_self(padding_of(b) & distances(h).ge(0), h), false);
    },
    [](Toy& net, T h, B) { return attend(h, net.layer(1, h), distances(h).abs().lt(3), false); },
    [](Toy& net, T h, B b) {
      return attend(h, net.layer(2, h), at::where(or_self(padding_of(b), h), distances(h) * 0.1, -3e38), false);
    },
    [](Toy& net, T h, B b) {
      const at::Tensor document = b.at("real").cumsum(1).div(20, "floor");
      return attend(net.layer(1, h), h, document.unsqueeze(2).eq(document.unsqueeze(1)).unsqueeze(1), false);
    },
    [](Toy& net, T h, B b) {
      const at::Tensor keys = net.layer(1, h).slice(2, 0, 3).unsqueeze(1).repeat_interleave(2, 1);
      const at::Tensor mask = or_self(padding_of(b) & distances(h).ge(0), h);
      const at::Tensor queries = h.unflatten(2, {2, 3}).transpose(1, 2);
      return at::scaled_dot_product_attention(queries, keys, keys, mask).transpose(1, 2).flatten(2);
    },
    [](Toy& net, T h, B) { return net.layer(1, h.transpose(0, 1)).transpose(0, 1); },
    [](Toy& net, T h, B) { return net.layer(2, h.flatten(0, 1)).view(h.sizes()); },
    [](Toy& net, T h, B) { return at::cat({-h.chunk(2, 2)[1], net.layer(1, h).chunk(2, 2)[0]}, 2); },
    [](Toy& net, T h, B b) { return net.layer(1, h) * b.at("real").unsqueeze(2); },
    [](Toy& net, T h, B b) { return net.layer(2, h).masked_fill(b.at("real").logical_not().unsqueeze(2), 1); },
    // These come near to treating tokens alike, or to being finite everywhere.
    [](Toy& net, T h, B b) { return attend(h, net.layer(2, h), at::where(padding_of(b), 0, -2.0), false); },
    [](Toy& net, T h, B) { return h + net.layer(1, h).mean(1, true); },
    [](Toy& net, T h, B) { return h + net.layer(1, h).roll(1, 1); },
    [](Toy& net, T h, B) { return at::cat({h.slice(1, 0, 1), net.layer(2, h).slice(1, 0, -1)}, 1); },
    [](Toy& net, T h, B) { return net.layer(1, h).transpose(1, 2).reshape(h.sizes()); },
    [](Toy& net, T h, B) { return h + net.layer(1, h).softmax(1); },
    [](Toy& net, T h, B) {
      const at::Tensor y = net.layer(1, h);
      return y / y.square().sum(2, true).sqrt() * net.layers[2]->bias;
    },
    [](Toy& net, T h, B) { return net.layer(2, h).square().mean(2, true).log() * net.layers[1]->bias * 0.1 + h; },
};

constexpr Layer kLosses[] = {
    [](Toy& net, T h, B b) { return token_loss(net.layer(3, h), b.at("y")); },
    [](Toy& net, T h, B b) { return token_loss(net.layer(3, h).slice(1, 0, -1), b.at("y").slice(1, 1)); },
    [](Toy& net, T h, B b) { return at::cross_entropy_loss(net.layer(3, h).transpose(1, 2), b.at("y")); },
    [](Toy& net, T h, B b) {
      const at::Tensor losses =
          at::cross_entropy_loss(net.layer(3, h).flatten(0, 1), b.at("y").flatten().relu(), {}, 0);
      return (losses * b.at("y").ge(0).flatten()).sum() / b.at("y").ge(0).sum();
    },
    [](Toy& net, T h, B b) { return net.layer(3, h).index({b.at("y").ge(0)}).square().mean(); },
    [](Toy& net, T h, B) { return net.layer(3, h.select(1, 0)).square().mean(); },
};

// Rows are padded on the right, on the left or in holes, and some have no label.
Batch random_tokens(std::mt19937& random) {
  const int64_t length = 2 + random() % 70;
  const at::Generator generator = at::detail::createCPUGenerator(random());
  const at::Tensor lengths = at::randint(1, length + 1, {4, 1}, generator, at::kLong);
  const at::Tensor right = at::arange(length).lt(lengths);
  const at::Tensor real =
      std::array{right, right.flip(1), right & at::rand({4, length}, generator).lt(0.7)}[random() % 3];
  const at::Tensor labelled = real & at::rand({4, length}, generator).lt(at::rand({4, 1}, generator) - 0.2);
  labelled[0][1] = true;
  return {{"x", at::randn({4, length, kWidth}, generator)},
          {"real", real},
          {"y", at::where(labelled, at::randint(kWidth, {4, length}, generator, at::kLong), -100)}};
}

TEST_F(DeadRows, RandomModelsAndMasksTrainAsInOneProcess) {
  const char* asked = std::getenv("PIPEWRIGHT_CASES");
  for (int seed = 0; seed < (asked != nullptr ? std::stoi(asked) : 60); ++seed) {
    std::mt19937 random(seed);
    std::vector<size_t> layers(1 + random() % 4);
    for (size_t& layer : layers) layer = random() % std::size(kLayers);
    const size_t last = random() % std::size(kLosses);
    const ToyLoss loss = [&](Toy& net, const Batch& b) {
      at::Tensor h = net.layer(0, b.at("x"));
      for (const size_t layer : layers) h = kLayers[layer](net, h, b);
      return kLosses[last](net, h, b);
    };
    const Batch batch = random_tokens(random);
    // Every loss is a mean, so replicas may all take the whole batch.
    Twins twins(toy(loss), absl::StrCat("ddp=true,partitions=", std::min(World::join().size(), 2),
                                        ",microbatches=", 1 + seed % 2, seed % 3 == 0 ? ",recompute=always" : ""));
    const double found = twins.model.train_step(batch, twins.spread.loss).loss();
    const at::Tensor expected = twins.plain.loss(batch);
    expected.backward();
    SCOPED_TRACE(c10::str("seed ", seed, ": layers ", c10::ArrayRef(layers), " and loss ", last));
    EXPECT_NEAR(found, expected.item<double>(), 1e-4);
    EXPECT_EQ(difference(twins.model.gather_gradients(), gradients_of(*twins.plain.module), 2e-4), "");
  }
}

}  // namespace
}  // namespace pipewright::testing

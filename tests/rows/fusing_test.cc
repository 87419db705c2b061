// What the passes make of the usual parts of a transformer, and what the kernels keep.
#include <gmock/gmock.h>

#include "kernels/rows/builder.h"
#include "kernels/rows/derivative.h"
#include "tests/rows/subject.h"

namespace pipewright::testing {
namespace {

using P = const TensorList&;
using T = const at::Tensor&;
using ::testing::ElementsAre;

// The parameters are two activations, a weight for each column, and three matrices.
std::string operators_of(const Loss& body) {
  const Loss loss = [&](P p) { return body(p).cumsum(0).sum(); };
  at::manual_seed(0);
  const TensorList values{at::randn({2, 3, 16}),   at::randn({2, 3, 16}),   at::randn({16}),
                          at::randn({16, 16}) / 4, at::randn({16, 16}) / 4, at::randn({8, 16}) / 4};
  Fused fused(loss, values);
  const TensorList found = fused.run();
  for (size_t i = 0; T expected : run_plain(loss, values)) {
    EXPECT_EQ(found[i].defined(), expected.defined()) << i;
    EXPECT_TRUE(!expected.defined() || found[i].allclose(expected, 1e-3, 1e-4)) << i;
    ++i;
  }
  const std::string all = fused.operators();
  return all.substr(0, all.rfind(" cumsum"));
}

at::Tensor heads(T x) { return x.unflatten(2, {-1, 4}).transpose(1, 2); }

TEST(Fusing, AnRmsNormIsOneKernelHoweverItIsSpelt) {
  EXPECT_EQ(operators_of([](P p) { return p[2] * (p[0] * (p[0].pow(2).mean(-1, true) + 1e-6).rsqrt()); }), "rows");
  EXPECT_EQ(operators_of([](P p) { return p[0] / ((p[0] * p[0]).sum(2, true) / 16).sqrt() * (1 + p[2]); }), "rows");
  EXPECT_EQ(operators_of([](P p) { return p[0] / p[0].norm(2, {-1}, true).clamp_min(1e-6) * 4 * p[2]; }), "rows");
  EXPECT_EQ(operators_of([](P p) { return at::rms_norm(p[0], {16}, p[2]); }), "rows");
}

TEST(Fusing, RotationsGatesAndSpeltActivationsAreOneKernelEach) {
  EXPECT_EQ(operators_of([](P p) {
              const at::Tensor q = heads(p[0]), angles = at::arange(12.0).view({3, 4});
              return q * angles.cos() + at::cat({-q.slice(3, 2), q.slice(3, 0, 2)}, -1) * angles.sin();
            }),
            "rows");
  EXPECT_EQ(operators_of([](P p) {
              const TensorList halves = p[0].chunk(2, -1);
              return at::silu(halves[0]) * halves[1];
            }),
            "rows");
  EXPECT_EQ(operators_of([](P p) { return 0.5 * p[0] * (1 + (0.79788 * (p[0] + 0.044715 * p[0].pow(3))).tanh_()); }),
            "rows");
}

TEST(Fusing, AResidualSumJoinsTheNextNormAndProjectionsShareAKernel) {
  EXPECT_EQ(operators_of([](P p) {
              const at::Tensor h = p[0] + p[1];
              const at::Tensor y = at::layer_norm(h, {16}, p[2]);
              return at::silu(at::linear(y, p[3])) * at::linear(y, p[4]) + h;
            }),
            "rows projections rows");
}

TEST(Fusing, AttentionTakesGroupedKeysUnrepeated) {
  const auto with = [](at::Tensor (*repeat)(T)) {
    return operators_of([&](P p) {
      const at::Tensor keys = heads(at::linear(p[1], p[5]));
      return at::scaled_dot_product_attention(heads(p[0]), repeat(keys), repeat(keys));
    });
  };
  EXPECT_EQ(with([](T k) { return k.unsqueeze(2).expand({2, 2, 2, 3, 4}).reshape({2, 4, 3, 4}); }), "linear attention");
  EXPECT_EQ(with([](T k) { return k.repeat_interleave(2, 1); }), "linear attention");
  EXPECT_EQ(with([](T k) { return k.unsqueeze(1).expand({2, 2, 2, 3, 4}).reshape({2, 4, 3, 4}); }),
            "linear reshape reshape attention");
}

TEST(Fusing, AHeadTakesItsScaleAndItsSoftCap) {
  EXPECT_EQ(operators_of([](P p) {
              const at::Tensor logits = (at::linear(p[0], p[5]) * 3 / 2).tanh() * 2;
              return at::cross_entropy_loss(logits.view({6, 8}), at::arange(6), {}, at::Reduction::None);
            }),
            "cross_entropy");
}

TEST(Fusing, ARowProgramReadsNothingOfItsDeadRows) {
  const at::Tensor x = at::randn({5, 16});
  x.slice(0, 3).fill_(NAN);
  Fused fused([](P p) { return at::layer_norm(p[0], {16}, p[1]).slice(0, 0, 3).sum(); }, {x, at::ones({16})});
  for (T result : fused.run()) EXPECT_TRUE(result.isfinite().all().item<bool>());
}

TEST(Fusing, TheBackwardOfASumAndItsNormKeepsTheSumAloneAndWritesOneGradientForBothTerms) {
  namespace rows = kernels::rows;
  const rows::Port port{rows::Dtype::kFloat, 64};
  rows::Builder builder;
  const rows::Row first = builder.load(port);
  const rows::Row sum = first + builder.load(port);
  builder.store(port, sum);
  builder.store(port, sum * (sum * sum).mean().apply(rows::Op::kRsqrt));
  const rows::Derivative derivative = rows::derive(builder.finish(), {true, true}, {true, true});
  const rows::Program& backward = derivative.program;
  EXPECT_THAT((std::array{backward.reads(0), backward.reads(1), backward.reads(2), backward.reads(3)}),
              ElementsAre(false, false, true, false))
      << backward.to_string();
  EXPECT_THAT(derivative.gradients, ElementsAre(2, 2));
}

}  // namespace
}  // namespace pipewright::testing

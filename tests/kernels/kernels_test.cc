// Each kernel against LibTorch's own operators in double precision, with every instruction set that this machine has.
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <thread>

#include "kernels/attention.h"
#include "kernels/batch_norm.h"
#include "kernels/convolution.h"
#include "kernels/cross_entropy.h"
#include "kernels/loops.h"
#include "kernels/matmul.h"
#include "kernels/rows/builder.h"

namespace pipewright::kernels {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

class Kernels : public testing::TestWithParam<int64_t> {
 protected:
  Kernels() {
    hwy::SetSupportedTargetsForTest(GetParam());
    at::manual_seed(0);
  }
  ~Kernels() override { hwy::SetSupportedTargetsForTest(0); }
};

std::vector<int64_t> instruction_sets() {
  const int64_t supported = hwy::SupportedTargets();
  std::vector<int64_t> sets{supported};
  for (const int64_t widest : {HWY_AVX2, HWY_SSE2}) {
    if ((supported & widest) != 0) sets.push_back(supported & -widest);
  }
  return sets;
}
INSTANTIATE_TEST_SUITE_P(On, Kernels, testing::ValuesIn(instruction_sets()));

// Random contents, in a layout that is packed, has its axes reversed, or has gaps and an odd start.
at::Tensor random(at::IntArrayRef sizes, int layout = 0) {
  at::Tensor tensor = at::randn(sizes);
  if (layout == 1) {
    std::vector<int64_t> reversed(sizes.size());
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    return tensor.permute(reversed).contiguous().permute(reversed);
  }
  return layout == 2 ? at::constant_pad_nd(tensor, {1, 2}).narrow(-1, 1, sizes.back()) : tensor;
}

at::Tensor exact(const at::Tensor& tensor) { return tensor.to(at::kDouble).requires_grad_(); }

testing::AssertionResult near(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.sizes() != expected.sizes())
    return testing::AssertionFailure() << actual.sizes() << " is not " << expected.sizes();
  const at::Tensor truth = expected.detach().to(at::kDouble);
  const double scale = std::max(1.0, truth.nan_to_num(0, 0, 0).abs().max().item<double>());
  if (at::allclose(actual.to(at::kDouble), truth, 1e-5, 3e-6 * scale, /*equal_nan=*/true))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "off by " << (actual - truth).abs().max().item<double>() << " in "
                                     << actual.sizes();
}

// Runs a program of one input and one output.
at::Tensor map_rows(const at::Tensor& x, at::ScalarType dtype, const std::function<rows::Row(rows::Row)>& function,
                    uint64_t seed = 0) {
  const int width = static_cast<int>(x.size(-1));
  rows::Builder builder;
  const rows::Row input = builder.load({row_dtype(x.scalar_type()).value(), width});
  builder.store({row_dtype(dtype).value(), width}, function(input));
  return run_rows(builder.finish(), {x.sizes(), x.strides()}, {&x, 1}, {&seed, 1}, at::kCPU).front();
}

at::Tensor drop(const Dropout& dropout, const at::Tensor& x) {
  const auto masked = [&](const rows::Row& row) {
    return row * row.builder->mask(0, dropout.probability, row.width());
  };
  return map_rows(x, at::kFloat, masked, dropout.seed);
}

TEST_P(Kernels, EachFunctionOfARowProgramIsRightForAllMagnitudes) {
  using rows::Op;
  const at::Tensor sizes =
      at::cat({at::logspace(-44, 38.5, 4001), at::linspace(0, 110, 4001), at::tensor({kInfinity, NAN})});
  const at::Tensor x = at::cat({sizes, -sizes});
  const std::pair<Op, at::Tensor (*)(const at::Tensor&)> functions[] = {
      {Op::kSqrt, at::sqrt}, {Op::kRsqrt, at::rsqrt}, {Op::kExp, at::exp},
      {Op::kLog, at::log},   {Op::kTanh, at::tanh},   {Op::kSigmoid, at::sigmoid},
      {Op::kErf, at::erf},   {Op::kSin, at::sin},     {Op::kCos, at::cos}};
  for (const auto& [op, plain] : functions) {
    const at::Tensor found = map_rows(x, at::kFloat, [&](const rows::Row& row) { return row.apply(op); });
    const double absolute = op == Op::kSin || op == Op::kCos || op == Op::kLog ? 2e-7 : 1e-37;
    const at::Tensor is_right = at::isclose(found, plain(x.to(at::kDouble)).to(at::kFloat), 2e-6, absolute, true);
    EXPECT_TRUE(is_right.all().item<bool>()) << rows::name_of(op) << " of " << x.index({~is_right}).slice(0, 0, 5);
  }
}

TEST_P(Kernels, RowProgramsLoadAndRoundSixteenBitsAsLibTorchDoes) {
  const auto same = [](const rows::Row& row) { return row; };
  const auto equal = [](const at::Tensor& a, const at::Tensor& b) { return at::allclose(a, b, 0, 0, true); };
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    const at::Tensor all = at::arange(-32768, 32768, at::kShort).view(dtype);
    EXPECT_TRUE(equal(map_rows(all, at::kFloat, same), all.to(at::kFloat))) << dtype;
    const at::Tensor ties = (all.slice(0, 1).to(at::kDouble) + all.slice(0, 0, -1)).div(2).to(at::kFloat);
    const at::Tensor x =
        at::cat({all.to(at::kFloat), ties, ties * 1.000001, ties * 0.999999, at::logspace(4.8, 6, 999)});
    EXPECT_TRUE(equal(map_rows(x, dtype, same), x.to(dtype))) << dtype;
    const auto round = [&](const rows::Row& row) { return row.rounded(row_dtype(dtype).value()); };
    EXPECT_TRUE(equal(map_rows(x, at::kFloat, round), x.to(dtype).to(at::kFloat))) << dtype;
  }
}

TEST_P(Kernels, DropoutIsUnbiasedAndUncorrelated) {
  const at::Tensor ones = at::ones({256, 4096});
  for (const double probability : {0.1, 0.5, 0.97}) {
    const auto noise = [&](uint64_t seed) {
      return (drop({probability, seed}, ones) - 1) / std::sqrt(probability / (1 - probability));
    };
    const at::Tensor first = noise(1);
    // Five standard deviations of a mean of 2^20.
    for (const at::Tensor& other : {ones, noise(2), first.roll(1, 0), first.roll(1, 1), first.roll(16, 1)}) {
      EXPECT_NEAR((first * other).mean().item<double>(), 0, 0.005) << probability;
    }
  }
}

TEST_P(Kernels, DropoutHasOneMaskForAnyStridesAndInstructions) {
  const Dropout dropout{0.25, 7};
  hwy::SetSupportedTargetsForTest(0);
  const at::Tensor mask = drop(dropout, at::ones({33, 259}));
  hwy::SetSupportedTargetsForTest(GetParam());
  EXPECT_TRUE(near(mask, mask.ne(0) / 0.75));
  for (int layout = 0; layout < 3; ++layout) {
    const at::Tensor x = random({33, 259}, layout);
    x[3].fill_(kInfinity);
    EXPECT_TRUE(near(drop(dropout, x), x * mask));
  }
}

TEST_P(Kernels, BatchNormWithAndWithoutRelu) {
  for (const bool relu : {false, true}) {
    for (int layout = 0; const int64_t channels : {1, 19, 32}) {
      const at::Tensor x = random({3, channels, 13, 9}, layout).add_(3);
      const at::Tensor weight = random({channels}, layout);
      const at::Tensor bias = random({channels}, layout);
      const at::Tensor dy = random(x.sizes(), layout++);
      const std::array plain{exact(x), exact(weight), exact(bias)};
      const at::Tensor mean = at::zeros({channels}, at::kDouble);
      const at::Tensor variance = mean.clone();
      at::Tensor y = at::batch_norm(plain[0], plain[1], plain[2], mean, variance, true, 1, 1e-5, false);
      if (relu) y = y.relu();
      y.backward(dy);
      const BatchNorm norm(x, weight, bias, 1e-5, relu);
      EXPECT_TRUE(near(norm.forward(), y));
      EXPECT_TRUE(near(norm.mean(), mean));
      EXPECT_TRUE(near(norm.unbiased_variance(), variance));
      EXPECT_TRUE(near(norm.backward(dy).x, plain[0].grad()));
      EXPECT_TRUE(near(norm.backward(dy).weight, plain[1].grad()));
      EXPECT_TRUE(near(norm.backward(dy).bias, plain[2].grad()));
    }
  }
  const at::Tensor x = at::tensor({1.F, kInfinity}).view({2, 1, 1, 1});
  EXPECT_TRUE(BatchNorm(x, at::ones({1}), at::ones({1}), 1e-5, true).forward().isnan().all().item<bool>());
}

TEST_P(Kernels, ProductsOfBothLibrariesInEveryLayout) {
  for (const int64_t size : {1, 7, 101}) {
    for (int layouts = 0; layouts < 27; ++layouts) {
      const at::Tensor a = random({size, 67}, layouts % 3);
      const at::Tensor b = random({67, 83}, layouts / 3 % 3);
      const at::Tensor bias = random({83}, 2);
      const at::Tensor truth = exact(a).mm(exact(b));
      EXPECT_TRUE(near(kernels::matmul(a, b), truth));
      EXPECT_TRUE(near(kernels::matmul(a, b, bias), truth + bias));

      const at::Tensor sum = random({size, 83}, layouts / 9).fill_(NAN);
      const at::Tensor rows = at::full({67}, NAN);
      for (const int times : {1, 2}) {
        add_matmul(sum, times == 1, a, b);
        add_rows(rows, times == 1, a);
        EXPECT_TRUE(near(sum, times * truth));
        EXPECT_TRUE(near(rows, times * exact(a).sum(0)));
      }
    }
  }
}

TEST_P(Kernels, ConvolutionsPlainAndTransposed) {
  const std::vector<Convolution> all{
      {{1, 1}, {1, 1}, {1, 1}, {0, 0}},          {{2, 3}, {0, 2}, {2, 1}, {0, 0}},
      {{2, 2}, {0, 0}, {1, 1}, {0, 0}, 1, true}, {{3, 1}, {1, 0}, {1, 2}, {0, 0}, 1, true},
      {{2, 2}, {1, 1}, {1, 1}, {1, 0}, 1, true}, {{1, 1}, {1, 1}, {1, 1}, {0, 0}, 3}};
  for (const Convolution& c : all) {
    for (int layout = 0; const int64_t channels : {3, 21, 48}) {
      const at::Tensor x = Convolution::laid_out(random({2, channels, 10, 7}, layout));
      const at::Tensor w =
          random({c.transposed ? channels : 18, c.transposed ? 18 : channels / c.groups, 3, 2}, layout);
      const at::Tensor bias = random({18}, layout);
      const std::array plain{exact(x), exact(w), exact(bias)};
      const at::Tensor y = at::convolution(plain[0], plain[1], plain[2], c.stride, c.padding, c.dilation, c.transposed,
                                           c.output_padding, c.groups);
      const at::Tensor dy = Convolution::laid_out(random(y.sizes(), layout++));
      y.backward(dy);
      EXPECT_TRUE(near(c.forward(x, w, bias), y));
      EXPECT_TRUE(near(c.x_gradient(x, w, dy), plain[0].grad()));
      const at::Tensor dw = at::full_like(w, NAN);
      const at::Tensor dbias = at::full_like(bias, NAN);
      for (const int times : {1, 2}) {
        c.add_w_gradient(dw, times == 1, x, w, dy);
        Convolution::add_bias_gradient(dbias, times == 1, dy);
        EXPECT_TRUE(near(dw, times * plain[1].grad()));
        EXPECT_TRUE(near(dbias, times * plain[2].grad()));
      }
    }
  }
}

TEST_P(Kernels, CrossEntropyWholeAndInChunks) {
  for (const int64_t most_bytes : {1, 40000, 1 << 30}) {
    for (int layout = 0; const int64_t classes : {2, 19, 3101}) {
      const at::Tensor x = random({37, 23}, layout);
      const at::Tensor w = random({23, classes}, layout);
      const at::Tensor bias = random({classes}, layout);
      const at::Tensor dy = random({37}, layout++);
      const at::Tensor labels = at::randint(1, classes, {37, 2}, at::kLong).select(1, 0);
      labels.slice(0, 0, 37, 5).fill_(-100);
      bias[0] = -kInfinity;
      const std::array plain{exact(x), exact(w), exact(bias)};
      const at::Tensor losses =
          at::cross_entropy_loss(plain[0].mm(plain[1]) + plain[2], labels, {}, at::Reduction::None);
      losses.backward(dy);

      LinearCrossEntropy head(x, w, bias, labels, -100, nullptr, most_bytes);
      EXPECT_TRUE(near(head.forward(true), losses));
      EXPECT_TRUE(near(head.x_gradient(dy), plain[0].grad()));
      const at::Tensor dw = at::full_like(w, NAN);
      const at::Tensor dbias = at::full_like(bias, NAN);
      for (const int times : {1, 2}) {
        head.add_w_gradient(dw, times == 1, dy);
        head.add_bias_gradient(dbias, times == 1, dy);
        EXPECT_TRUE(near(dw, times * plain[1].grad()));
        EXPECT_TRUE(near(dbias, times * plain[2].grad()));
      }
    }
  }
}

// Most of the probabilities are below the least normal number of fp16.
TEST_P(Kernels, CrossEntropyInFp16KeepsSmallProbabilities) {
  const at::Tensor x = random({4, 8}).to(at::kHalf);
  const at::Tensor w = random({8, 20000}).to(at::kHalf);
  const at::Tensor labels = at::arange(4);
  const at::Tensor logits = exact(x.mm(w));
  at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum).backward();
  const at::Tensor expected = x.t().to(at::kDouble).mm(logits.grad());

  LinearCrossEntropy head(x, w, {}, labels, -100);
  head.forward(false);
  const at::Tensor dw = at::empty(w.sizes());
  head.add_w_gradient(dw, true, at::ones({4}));
  EXPECT_LT(((dw - expected) / expected).abs().median().item<double>(), 1e-3);
}

TEST_P(Kernels, CrossEntropyRefusesALabelThatIsNoClass) {
  for (const int64_t label : {-1, 3}) {
    LinearCrossEntropy head(random({1, 2}), random({2, 3}), {}, at::full({1}, label, at::kLong), -100);
    EXPECT_THAT([&] { head.forward(false); },
                testing::ThrowsMessage<c10::IndexError>(testing::HasSubstr("out of bounds")));
  }
}

// With the identity as its values, attention gives its own weights, and so shows which were dropped.
void expect_as_unfused(const Attention& attention) {
  const std::array plain{exact(attention.query), exact(attention.key), exact(attention.value)};
  Attention probe = attention;
  probe.value = at::eye(attention.key.size(2)).expand({attention.key.size(0), attention.key.size(1), -1, -1});
  const at::Tensor kept = probe.forward().ne(0) / (1 - attention.dropout.probability);

  const std::optional mask =
      attention.mask.defined()
          ? std::optional(attention.mask.is_floating_point() ? exact(attention.mask).detach() : attention.mask)
          : std::nullopt;
  const at::Tensor weights = at::scaled_dot_product_attention(plain[0], plain[1], probe.value.to(at::kDouble), mask, 0,
                                                              attention.causal, attention.scale, true);
  const at::Tensor y = (weights * kept).matmul(plain[2].repeat_interleave(plain[0].size(1) / plain[1].size(1), 1));
  const auto visible = weights.ne(0).sum().item<double>();
  const double probability = attention.dropout.probability;
  EXPECT_NEAR(kept.ne(0).sum().item<double>() / visible, 1 - probability, 5 * std::sqrt(probability / visible));

  const at::Tensor dy = random(y.sizes(), 1);
  y.backward(dy);
  EXPECT_TRUE(near(attention.forward(), y));
  const std::array gradients = attention.backward(dy);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(near(gradients[i], plain[i].grad())) << "input " << i;
}

TEST_P(Kernels, AttentionUnderMasksAndDropout) {
  for (int layout = 0;
       const auto [queries, keys, key_heads] : {std::tuple(1, 1, 4), {5, 70, 2}, {64, 64, 4}, {97, 33, 1}}) {
    for (const double probability : {0.0, 0.3}) {
      SCOPED_TRACE(testing::Message() << queries << " queries, " << keys << " keys, dropout " << probability);
      Attention attention{.query = random({2, 4, queries, 11}, layout % 3),
                          .key = random({2, key_heads, keys, 11}, (layout + 1) % 3),
                          .value = random({2, key_heads, keys, 18}, (layout + 2) % 3),
                          .scale = 0.4,
                          .dropout = {probability, 5}};
      ++layout;
      expect_as_unfused(attention);
      attention.causal = true;
      expect_as_unfused(attention);
      attention.causal = false;

      // The first batch may see nothing at all, and then every second query.
      attention.mask = at::rand({2, 1, 1, keys}) < 0.7;
      attention.mask[0] = false;
      attention.mask.select(3, 0)[1] = true;
      expect_as_unfused(attention);
      attention.mask = random({queries, keys}, 1);
      attention.mask.slice(0, 1, queries, 2).fill_(-kInfinity);
      expect_as_unfused(attention);
    }
  }
}

TEST_P(Kernels, AttentionKeepsANanToItsOwnHead) {
  const Attention attention{random({1, 2, 3, 4}), random({1, 2, 3, 4}), random({1, 2, 3, 4})};
  attention.key[0][0][1][1] = NAN;
  for (const at::Tensor& result : {attention.forward(), attention.backward(random({1, 2, 3, 4}))[0]}) {
    EXPECT_TRUE(result[0][0].isnan().all().item<bool>());
    EXPECT_TRUE(result[0][1].isfinite().all().item<bool>());
  }
}

TEST(Threads, LoopsUseAllOfLibTorchsAndPassOnAFailure) {
  const int before = at::get_num_threads();
  at::set_num_threads(3);
  std::vector<std::thread::id> threads(3);
  for_rows(3, 1 << 20, [&](int64_t begin, int64_t) { threads[begin] = std::this_thread::get_id(); });
  EXPECT_EQ(std::set(threads.begin(), threads.end()).size(), 3);
  const auto fail_on_the_last = [](int64_t, int64_t end) { TORCH_CHECK_INDEX(end < 3, "the last row"); };
  EXPECT_THROW(for_rows(3, 1 << 20, fail_on_the_last), c10::IndexError);
  at::set_num_threads(before);
}

}  // namespace
}  // namespace pipewright::kernels

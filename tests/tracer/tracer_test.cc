// The tracer alone, in one process. What its graphs compute is tested through the engine.
#include <gmock/gmock.h>

#include <functional>

#include "engine/planning/trace.h"
#include "models/encoder_decoder.h"
#include "models/gpt2.h"
#include "models/lstm_language_model.h"
#include "models/token_loss.h"
#include "models/unet.h"
#include "partitioner/prices.h"
#include "proto/profiles.h"
#include "tensors/modes.h"
#include "tests/tracer/tracer.h"

namespace pipewright {
namespace {

using ::testing::ElementsAre;

at::Tensor ids(int64_t rows, int64_t length) { return at::zeros({rows, length}, at::kLong); }

TEST(ShapeRules, LeaveNoRealWorkInTheReferenceModels) {
  const auto real_runs = [](const torch::nn::Module& module, const std::function<at::Tensor(int64_t)>& loss) {
    Tracer tracer(module);
    for (const int64_t length : {8, 12}) tracer.record([&] { return loss(length); });
    return tracer.shapes.real_runs();
  };
  models::Gpt2 gpt2(models::Gpt2Options{11, 16, 8, 1, 2, 0.1});
  EXPECT_EQ(real_runs(*gpt2, [&](int64_t n) { return models::token_loss(gpt2(ids(2, n)), ids(2, n)); }), 0);

  models::EncoderDecoder translator(models::EncoderDecoderOptions{11, 16, 8, 1, 2, 0.1});
  EXPECT_EQ(real_runs(*translator,
                      [&](int64_t n) {
                        return models::token_loss(translator(ids(2, n), ids(2, n).eq(0), ids(2, n), ids(2, n).eq(0)),
                                                  ids(2, n));
                      }),
            0);

  models::UNet unet(models::UNetOptions{1, 3, 2, 2});
  EXPECT_EQ(real_runs(*unet, [&](int64_t n) { return unet(at::zeros({2, 1, n, n})).mean(); }), 0);

  models::LstmLanguageModel lstm(models::LstmOptions{11, 8, 2, 0.1});
  EXPECT_EQ(real_runs(*lstm, [&](int64_t n) { return lstm->forward(ids(n, 2), {}).first.mean(); }), 0);

  torch::nn::Transformer stock(torch::nn::TransformerOptions(8, 2, 1, 1).dim_feedforward(16));
  EXPECT_EQ(real_runs(*stock, [&](int64_t n) { return stock(at::zeros({n, 2, 8}), at::ones({n, 2, 8})).mean(); }), 0);
}

// The oracle is LibTorch's own autocast, on real tensors.
TEST(ShapeRules, GiveAutocastsDtypesWithoutRunningAKernel) {
  namespace functional = torch::nn::functional;
  using T = const at::Tensor&;
  const at::Tensor labels = at::zeros({2, 4, 4}, at::kLong);
  const auto flat = [](T w) { return w.flatten().slice(0, 0, 4); };
  const auto matrix = [](T x) { return x[0][0]; };
  // Each takes an activation of either dtype, and an fp32 weight. Both have the shape [2, 4, 4, 4].
  const std::vector<std::pair<const char*, std::function<at::Tensor(T, T)>>> cases = {
      {"linear", [&](T x, T w) { return at::linear(x, matrix(w), flat(w)); }},
      {"matmul", [](T x, T w) { return x.matmul(w); }},
      {"addmm", [&](T x, T w) { return at::addmm(flat(w), matrix(x), matrix(w)); }},
      {"baddbmm", [](T x, T w) { return at::baddbmm(w[0], x[0], w[1]); }},
      {"einsum", [](T x, T w) { return at::einsum("abij,abjk->abik", {x, w.type_as(x)}); }},
      {"einsum without a sum", [](T x, T w) { return at::einsum("abij,abij->abij", {x, w}); }},
      {"conv2d", [](T x, T w) { return at::conv2d(x, w); }},
      {"conv_transpose1d", [](T x, T w) { return at::conv_transpose1d(x[0], w[0]); }},
      {"attention", [](T x, T w) { return at::scaled_dot_product_attention(x, w, w, w); }},
      {"embedding", [&](T x, T) { return at::embedding(matrix(x), labels); }},
      {"layer_norm", [&](T x, T w) { return at::layer_norm(x, {4}, flat(w), flat(w)); }},
      {"rms_norm", [&](T x, T w) { return at::rms_norm(x, {4}, flat(w)); }},
      {"group_norm", [&](T x, T w) { return at::group_norm(x, 2, flat(w), flat(w)); }},
      {"batch_norm", [&](T x, T w) { return at::batch_norm(x, flat(w), flat(w), {}, {}, true, 0.1, 1e-5, false); }},
      {"instance_norm",
       [&](T x, T w) { return at::instance_norm(x, flat(w), flat(w), {}, {}, true, 0.1, 1e-5, false); }},
      {"cross_entropy", [&](T x, T) { return functional::cross_entropy(x, labels); }},
      {"nll_loss", [&](T x, T) { return functional::nll_loss(x, labels); }},
      {"mse_loss", [](T x, T w) { return functional::mse_loss(x, w); }},
      {"softmax", [](T x, T) { return x.softmax(-1); }},
      {"gated", [](T x, T w) { return at::silu(x) * at::gelu(x).relu() + w.mean(); }},
      {"statistics", [](T x, T) { return x.pow(2).mean(-1, true).rsqrt(); }},
      {"dropout", [](T x, T) { return at::dropout(x, 0.5, true); }},
      {"cat", [](T x, T) { return at::cat({x, -x}, -1); }},
      {"mixed cat", [](T x, T w) { return at::cat({x, w}); }},
      {"stack", [](T x, T w) { return at::stack({x, w}); }},
      {"in place", [](T x, T w) { return x.clone().add_(w).relu_(); }},
  };
  torch::nn::Module module;
  const at::Tensor weight = module.register_parameter("weight", at::ones({2, 4, 4, 4}));
  for (const at::ScalarType reduced : {at::kBFloat16, at::kHalf}) {
    for (const at::ScalarType given : {reduced, at::kFloat}) {
      for (const auto& [name, forward] : cases) {
        SCOPED_TRACE(c10::str(name, " of ", given, " under ", reduced));
        const AutocastGuard autocast(at::kCPU, reduced);
        const at::Tensor real = forward((weight * 2).to(given), weight);
        Tracer tracer(module);
        tracer.record([&] {
          const at::Tensor recorded = forward((weight * 2).to(given), weight);
          EXPECT_EQ(recorded.scalar_type(), real.scalar_type());
          EXPECT_EQ(recorded.sizes(), real.sizes());
          EXPECT_TRUE(recorded.requires_grad());
          return recorded.mean();
        });
        EXPECT_EQ(tracer.shapes.real_runs(), 0);
      }
    }
  }
}

TEST(Recorder, EndsALoopThatWouldNot) {
  torch::nn::Linear layer(1, 1);
  const auto for_ever = [&]() -> at::Tensor {
    for (at::Tensor x = layer(at::ones({1}));;) x = x.neg();
  };
  EXPECT_THAT([&] { Tracer(*layer).record(for_ever); },
              testing::ThrowsMessage<std::exception>(testing::HasSubstr("up to 1000000 operators")));
}

// `forward` gives the same shapes when recorded as for real, and no kernel runs to find them.
template <class Module, class Forward>
void expect_true_shapes(Module module, Forward forward) {
  SCOPED_TRACE(c10::str(*module));
  const std::vector<at::Tensor> real = forward(module);
  Tracer tracer(*module);
  tracer.record([&] {
    const std::vector<at::Tensor> recorded = forward(module);
    for (size_t i = 0; i < real.size(); ++i) {
      EXPECT_EQ(recorded[i].sizes(), real[i].sizes());
      EXPECT_EQ(recorded[i].requires_grad(), real[i].requires_grad());
    }
    return recorded[0].mean();
  });
  EXPECT_EQ(tracer.shapes.real_runs(), 0);
}

TEST(ShapeRules, AgreeWithTheKernels) {
  namespace nn = torch::nn;
  const auto on = [](const std::vector<int64_t>& sizes) {
    return [=](auto& module) { return std::vector{module->forward(at::ones(sizes))}; };
  };
  expect_true_shapes(nn::Conv1d(nn::Conv1dOptions(4, 6, 3).stride(2).padding(2).dilation(2).groups(2)), on({2, 4, 11}));
  expect_true_shapes(nn::Conv2d(nn::Conv2dOptions(3, 5, {3, 5}).padding(torch::kSame)), on({2, 3, 7, 9}));
  expect_true_shapes(nn::Conv3d(nn::Conv3dOptions(2, 3, 2).padding(torch::kValid).bias(false)), on({1, 2, 3, 4, 5}));
  expect_true_shapes(
      nn::ConvTranspose2d(
          nn::ConvTranspose2dOptions(4, 6, 3).stride({2, 3}).padding(1).output_padding(1).groups(2).dilation(2)),
      on({2, 4, 5, 6}));
  expect_true_shapes(nn::GroupNorm(2, 4), on({2, 4, 5}));
  expect_true_shapes(nn::InstanceNorm1d(nn::InstanceNorm1dOptions(4).affine(true)), on({2, 4, 5}));
  expect_true_shapes(nn::LayerNorm(nn::LayerNormOptions({4, 5})), on({2, 4, 5}));
  expect_true_shapes(nn::GRU(nn::GRUOptions(3, 4).num_layers(2).batch_first(true).bidirectional(true)),
                     [](nn::GRU& gru) {
                       const auto [output, hidden] = gru(at::ones({2, 5, 3}));
                       return std::vector{output, hidden};
                     });
  expect_true_shapes(nn::LSTM(nn::LSTMOptions(3, 4).proj_size(2)), [](nn::LSTM& lstm) {
    const auto [output, state] = lstm(at::ones({5, 2, 3}));
    return std::vector{output, std::get<0>(state), std::get<1>(state)};
  });
}

TEST(Graph, HasOneStructureForBatchesThatDifferOnlyInContents) {
  torch::nn::Linear net(3, 3);
  Tracer tracer(*net);
  const auto record = [&](const at::Tensor& x) {
    return tracer.record([&] { return at::linear(x.sin(), net->weight, net->bias).mean(); });
  };
  const Recording first = record(at::zeros({2, 3}));
  const Recording other = record(at::ones({2, 3}));
  EXPECT_EQ(first.graph.nodes.size(), 2);
  EXPECT_EQ(first.graph.structure.value(), other.graph.structure.value());
  EXPECT_NE(first.known_digest.value(), other.known_digest.value());
  EXPECT_NE(first.graph.structure.value(), record(at::zeros({4, 3})).graph.structure.value());
}

TEST(Trace, NamesEachOperatorsModuleAndCostsAProductByItsSize) {
  torch::nn::Sequential net(
      {{"small", torch::nn::Linear(512, 512)}, {"relu", torch::nn::ReLU()}, {"large", torch::nn::Linear(512, 2048)}});
  Tracer tracer(*net);
  const auto linear = [&](const at::Tensor& x, int layer) { return at::linear(x, net[layer]->parameters()[0]); };
  Graph graph = tracer.record([&] { return linear(linear(at::ones({256, 512}), 0).relu(), 2).mean(); }).graph;
  GraphBuilder(graph).take_nodes(3);
  proto::Trace trace = make_trace(graph, *tracer.model, std::bind_front(counted_costs, std::cref(graph)));
  price(trace, proto::nominal_core());

  std::vector<std::string> places;
  for (const auto& op : trace.operators()) places.push_back(op.name() + " in " + op.module());
  EXPECT_THAT(places, ElementsAre("aten::linear in small", "aten::relu in small", "aten::linear in large"));
  EXPECT_NEAR(trace.operators(2).forward_seconds() / trace.operators(0).forward_seconds(), 4, 0.2);
  EXPECT_EQ(trace.operators(0).backward_input_seconds(), 0);
  EXPECT_GT(trace.operators(0).backward_weight_seconds(), 0);
  EXPECT_EQ(trace.values(trace.operators(2).outputs(0)).bytes(), 256 * 2048 * 4);
}

TEST(ModelTensors, RefusesTwoParametersInOneMemory) {
  torch::nn::Module module;
  const at::Tensor flat = at::zeros({8});
  module.register_parameter("a", flat.slice(0, 0, 5).detach());
  module.register_parameter("b", flat.slice(0, 3).detach());
  EXPECT_THAT([&] { ModelTensors{module}; },
              ::testing::ThrowsMessage<std::exception>(::testing::HasSubstr("'a' and 'b'")));
}

}  // namespace
}  // namespace pipewright

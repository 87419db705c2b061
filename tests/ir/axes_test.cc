// Each rule is held to what it promises: the operator, run on halves of an axis, gives the whole's result.
#include "ir/axes.h"

#include <gmock/gmock.h>

#include <set>

#include "engine/loss/part.h"
#include "tests/tracer/tracer.h"

namespace pipewright {
namespace {

using Operands = const std::vector<at::Tensor>&;

struct Case {
  std::string axes;
  std::vector<std::vector<int64_t>> shapes;
  std::function<at::Tensor(Operands)> call;
};

// This holds one operator, recorded on parameters of random contents.
class OneNode {
 public:
  explicit OneNode(const Case& one) {
    for (const auto& shape : one.shapes)
      operands_.push_back(module_.register_parameter(std::to_string(operands_.size()), at::randn(shape, at::kDouble)));
    recording_ = Tracer(module_).record([&] { return one.call(operands_).sum(); });
  }

  const Node& node() const { return recording_.graph.nodes.front(); }
  std::optional<Axes> axes() const { return axes_of(recording_.graph, node()); }

  Tensors inputs() const {
    Tensors tensors;
    for (const ValueId input : node().inputs) {
      const Value& value = recording_.graph.values[input];
      tensors.push_back(value.source == Value::Source::kKnown ? recording_.known[value.index] : operands_[value.index]);
    }
    return tensors;
  }

  at::Tensor run(const Tensors& inputs) const {
    torch::jit::Stack stack = node().bind(inputs);
    node().op->handle.callBoxed(stack);
    return stack.front().toTensor();
  }

 private:
  torch::nn::Module module_;
  std::vector<at::Tensor> operands_;
  Recording recording_;
};

std::optional<int64_t> position(const Axes::Labels& labels, int label) {
  const auto* found = std::ranges::find(labels, label);
  return found == labels.end() ? std::nullopt : std::optional(found - labels.begin());
}

at::Tensor run_in_halves(const OneNode& one, const Axes& axes, int label) {
  const std::optional<int64_t> joined = position(axes.result, label);
  std::vector<at::Tensor> parts;
  for (const int half : {0, 1}) {
    Tensors inputs = one.inputs();
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (const auto axis = position(axes.inputs[i], label)) inputs[i] = inputs[i].chunk(2, *axis)[half];
      if (!joined && axes.addend == i && half == 1) inputs[i] = at::zeros_like(inputs[i]);
    }
    parts.push_back(one.run(inputs));
  }
  if (joined) return at::cat(parts, *joined);
  return combine({.kind = Spread::Kind::kReduced, .combiner = axes.combiner}, {{{parts[0]}, {parts[1]}}},
                 parts[0].options());
}

TEST(Axes, SplittingALabelGivesTheWholeResult) {
  const at::Tensor ids = at::tensor({0, 2, 1, 1, 3, 0, 2, 2}, at::kLong).view({2, 4});
  const std::vector<Case> cases = {
      {"abc,dc,d->abd", {{2, 4, 6}, {8, 6}, {8}}, [](Operands t) { return at::linear(t[0], t[1], t[2]); }},
      {"abcd,.de->abce", {{2, 4, 6, 8}, {1, 8, 2}}, [](Operands t) { return t[0].matmul(t[1]); }},
      {"a,bc,ca->ba", {{6}, {2, 4}, {4, 6}}, [](Operands t) { return at::addmm(t[0], t[1], t[2]); }},
      {"ab..,cb..,c->ac..", {{2, 4, 5, 5}, {6, 4, 3, 3}, {6}}, [](Operands t) { return at::conv2d(t[0], t[1], t[2]); }},
      {"a..,...->a..",
       {{2, 4, 5}, {6, 2, 3}},
       [](Operands t) { return at::conv1d(t[0], t[1], {}, 1, at::IntArrayRef{0}, 1, 2); }},
      {"ab.,bc.->ac.", {{2, 4, 5}, {4, 6, 3}}, [](Operands t) { return at::conv_transpose1d(t[0], t[1]); }},
      {"abc.,ab..,ab..,c.->abc.",
       {{2, 2, 4, 8}, {2, 2, 6, 8}, {2, 2, 6, 8}, {4, 6}},
       [](Operands t) { return at::scaled_dot_product_attention(t[0], t[1], t[2], t[3]); }},
      {"a...,a...,a...->a...",
       {{2, 4, 4, 8}, {2, 2, 4, 8}, {2, 2, 4, 8}},
       [](Operands t) { return at::scaled_dot_product_attention(t[0], t[1], t[2], {}, 0, true, {}, true); }},
      {".a,bc->bca", {{4, 6}}, [&](Operands t) { return at::embedding(t[0], ids); }},
      {"ab.,.->ab.", {{2, 4, 6}, {6}}, [](Operands t) { return at::layer_norm(t[0], {6}, t[1]); }},
      {".a.,a,a->.a.",
       {{2, 4, 6}, {4}, {4}},
       [](Operands t) { return at::batch_norm(t[0], t[1], t[2], {}, {}, true, 0.1, 1e-5, false); }},
      {"a..,.->a..", {{2, 4, 6}, {4}}, [](Operands t) { return at::group_norm(t[0], 2, t[1]); }},
      {"a.b,ab->", {{2, 4, 4}}, [&](Operands t) { return at::cross_entropy_loss(t[0], ids, {}, at::Reduction::Sum); }},
      {"a.b,ab-> mean", {{2, 4, 4}}, [&](Operands t) { return at::cross_entropy_loss(t[0], ids); }},
      {"ab,ab-> mean", {{2, 4}, {2, 4}}, [](Operands t) { return at::mse_loss(t[0], t[1]); }},
      {"abc->.b.", {{2, 4, 6}}, [](Operands t) { return t[0].sum(at::IntArrayRef{0, -1}, true); }},
      {"ab->b norm", {{2, 4}}, [](Operands t) { return at::linalg_vector_norm(t[0], 3, 0); }},
      {"ab->a logsumexp", {{2, 4}}, [](Operands t) { return t[0].logsumexp(1); }},
      {"ab-> max", {{2, 4}}, [](Operands t) { return t[0].max(); }},
      {"ab,b->a", {{4, 4}, {4}}, [](Operands t) { return t[0].matmul(t[1]); }},
      {"abc,dc->abd", {{2, 4, 6}, {8, 6}}, [](Operands t) { return at::einsum("...k,nk", {t[0], t[1]}); }},
      {"a.,b.->ab", {{2, 4}, {6, 4}}, [](Operands t) { return at::cdist(t[0], t[1]); }},
      {".a->.a", {{4, 4}}, [](Operands t) { return t[0].flip(0); }},
      {"ab,ab->a.b", {{2, 4}, {2, 4}}, [](Operands t) { return at::stack({t[0], t[1]}, -2); }},
      {"abc->cab", {{2, 4, 6}}, [](Operands t) { return t[0].movedim(-1, 0); }},
      {"a.b->a.b", {{2, 4, 6}}, [](Operands t) { return at::constant_pad_nd(t[0], {0, 0, 1, 0}); }},
      {"a.b->a.b", {{2, 4, 6}}, [](Operands t) { return t[0].softmax(-2); }},
      {"a.,a.->a.", {{2, 4}, {2, 6}}, [](Operands t) { return at::cat({t[0], t[1]}, 1); }},
      {"a.->a.", {{2, 4}}, [](Operands t) { return t[0].slice(1, 1, 3); }},
      {"a.b,cb->acb", {{2, 1, 6}, {4, 6}}, [](Operands t) { return t[0] * t[1]; }},
      {"abc->cba", {{2, 4, 6}}, [](Operands t) { return t[0].transpose(0, -1); }},
      {"abc->bca", {{2, 4, 6}}, [](Operands t) { return t[0].permute({1, -1, 0}); }},
      {"..a->.a", {{2, 4, 6}}, [](Operands t) { return t[0].flatten(0, 1); }},
      {"ab.->ab..", {{2, 4, 8}}, [](Operands t) { return t[0].unflatten(2, {4, 2}); }},
  };
  for (const Case& one : cases) {
    SCOPED_TRACE(one.axes);
    const OneNode node(one);
    const Axes axes = node.axes().value();
    EXPECT_EQ(to_string(axes), one.axes);
    std::set<int> labels;
    for (const Axes::Labels& input : axes.inputs) labels.insert(input.begin(), input.end());
    labels.erase(Axes::kWhole);
    for (const int label : labels) EXPECT_TRUE(at::allclose(run_in_halves(node, axes, label), node.run(node.inputs())));
  }
}

TEST(Axes, AreWholeWhereNoRuleFits) {
  const std::vector<Case> cases = {
      {"no rule", {{4, 4}}, [](Operands t) { return t[0].tril(); }},
      {"no batch", {{4, 5, 5}, {6, 4, 3, 3}}, [](Operands t) { return at::conv2d(t[0], t[1]); }},
  };
  for (const Case& one : cases) EXPECT_FALSE(OneNode(one).axes()) << one.axes;
}

}  // namespace
}  // namespace pipewright

// The builder, the verifier, the passes and the interpreter, in one process.
#include <gmock/gmock.h>

#include "engine/runtime/interpreter.h"
#include "engine/runtime/lru_cache.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "passes/pipeline.h"
#include "tests/tracer/tracer.h"

namespace pipewright {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Optional;

class Compiling : public testing::Test, Interpreter::Environment {
 protected:
  // The graph is add, exp, mul and sum, and uses the result of `add` twice.
  at::Tensor loss() const {
    const at::Tensor sum = a_ + b_;
    return (sum.exp() * sum).sum();
  }

  // The model must have its parameters by the time that the tracer is made.
  torch::nn::Module module_;
  at::Tensor a_ = module_.register_parameter("a", at::randn({3}));
  at::Tensor b_ = module_.register_parameter("b\n\"", at::randn({3}));
  Tracer tracer_{module_};
  Recording recording_ = tracer_.record([this] { return loss(); });
  Graph graph_ = recording_.graph;

  std::string text(const Graph& graph) const { return to_string(graph, *tracer_.model); }

  void expect_true_gradients(const Graph& graph) {
    Interpreter interpreter(graph, recording_.known, {}, *tracer_.model, at::kCPU, *this);
    for (const Node& node : graph.nodes) interpreter.run({&node});
    const auto found = torch::autograd::grad({interpreter.fetch(graph.loss_terms.at(0))}, {a_, b_});
    const auto expected = torch::autograd::grad({loss()}, {a_, b_});
    for (const int i : {0, 1}) EXPECT_TRUE(at::allclose(found[i], expected[i], 1e-4, 1e-6));
  }

 private:
  at::Tensor load(ValueId value) override { return tracer_.model->parameters()[graph_.values[value].index].tensor; }
};

TEST_F(Compiling, ThePrinterShowsEachValueOnceAndKeepsNamesOnTheirLines) {
  EXPECT_EQ(text(graph_), R"(%0: Float[3] = parameter "a"
%1: Float[3] = parameter "b\n\""
%2: Float[3] = aten::add(%0, %1, 1)  # a,a->a
%3: Float[3] = aten::exp(%2)  # a->a
%4: Float[3] = aten::mul(%3, %2)  # a,a->a
%5: Float[] = aten::sum(%4, None)  # a->
loss %5
)");
}

TEST_F(Compiling, TheVerifierNamesEachKindOfDefect) {
  const auto defect_after = [&](const std::function<void(Graph&)>& spoil) {
    Graph graph = graph_;
    spoil(graph);
    return find_defect(graph);
  };
  EXPECT_EQ(find_defect(graph_), std::nullopt);
  EXPECT_THAT(defect_after([](Graph& g) { g.nodes[1].inputs[0] = 4; }),
              Optional(HasSubstr("aten::exp uses %4 before")));
  EXPECT_THAT(defect_after([](Graph& g) { g.nodes[1].inputs[0] = 99; }), Optional(HasSubstr("does not exist")));
  EXPECT_THAT(defect_after([](Graph& g) { g.nodes[1].outputs[0] = 2; }), Optional(HasSubstr("a second time")));
  EXPECT_THAT(defect_after([](Graph& g) { g.values[3].index = 0; }), Optional(HasSubstr("another source")));
  EXPECT_THAT(defect_after([](Graph& g) { g.nodes[1].op = nullptr; }), Optional(HasSubstr("exactly one")));
  EXPECT_THAT(defect_after([](Graph& g) { g.nodes[1].inputs.push_back(2); }), Optional(HasSubstr("2 inputs for 1")));
  EXPECT_THAT(defect_after([](Graph& g) { g.nodes[1].writes.push_back({1, 0}); }), Optional(HasSubstr("writes to")));
  EXPECT_THAT(defect_after([](Graph& g) { g.nodes.pop_back(); }), Optional(HasSubstr("the graph uses %5")));
}

// This takes exp(a + b), and gives the sum too.
std::optional<Rewrite> match_sum_and_exp(const Matcher& matcher, const Node& node) {
  const Node* sum = applies(&node, "exp") ? matcher.before(node, node.inputs[0]) : nullptr;
  if (sum == nullptr || !matcher.is_sum(*sum)) return std::nullopt;
  const auto run = [](const Kernel::Call& call) -> Kernel::Result {
    const at::Tensor sum = call.inputs[0] + call.inputs[1];
    return {{sum.exp(), sum}, [sum](const Tensors& given) -> Kernel::Gradients {
              const at::Tensor gradient = given[0] * sum.exp() + given[1];
              return {gradient, gradient};
            }};
  };
  return Rewrite{sum->inputs, {run}, sum, {result_of(node), result_of(*sum)}};
}

TEST_F(Compiling, AFusedNodeHasANameAndSeveralDifferentiableOutputs) {
  const NamedRule rule{"sum_and_exp", match_sum_and_exp};
  const Graph fused = run_passes(graph_, {{&rule, 1}});
  EXPECT_THAT(text(fused), HasSubstr("%3: Float[3], %2: Float[3] = fused::sum_and_exp(%0, %1)\n"));
  EXPECT_THAT(text(fused), Not(testing::ContainsRegex("aten::(add|exp)")));
  expect_true_gradients(fused);
}

TEST_F(Compiling, TheVerifierRunsAfterEachPass) {
  const NamedRule uses_itself{"faulty", [](const Matcher&, const Node& node) {
                                return applies(&node, "exp") ? std::optional(Rewrite{node.outputs}) : std::nullopt;
                              }};
  EXPECT_THAT([&] { run_passes(graph_, {{&uses_itself, 1}}); },
              testing::ThrowsMessage<std::exception>(HasSubstr("the pass fuse left a malformed graph")));
}

TEST_F(Compiling, APassCanInsertANode) {
  GraphBuilder builder(graph_);
  for (Node& node : builder.take_nodes()) {
    if (node.is("exp")) {
      const std::optional type = graph_.type(node.inputs[0]);
      Node copy{.op = &OperatorInfo::named("aten::clone"),
                .arguments = {{}, {}},
                .slots = {{0, -1}},
                .inputs = node.inputs,
                .grad_mode = true};
      node.inputs = builder.add_node(std::move(copy), {&type, 1}).outputs;
    }
    builder.append(std::move(node));
  }
  const Graph graph = run_passes(graph_, {});
  EXPECT_THAT(text(graph), HasSubstr("aten::exp(%6)"));
  expect_true_gradients(graph);
}

TEST(LruCache, ForgetsTheLeastRecentlyUsedByCountAndByWeight) {
  LruCache<int, int> cache(3, 10);
  const auto keys = [&] {
    std::vector<int> present;
    for (int key = 1; key < 10; ++key) {
      if (cache.find(key) != nullptr) present.push_back(key);
    }
    return present;
  };
  for (const int key : {1, 2, 3}) cache.insert(key, -key, 2);
  EXPECT_EQ(*cache.find(1), -1);
  cache.insert(4, -4, 2);
  EXPECT_THAT(keys(), testing::ElementsAre(1, 3, 4));
  cache.insert(5, -5, 7);
  EXPECT_THAT(keys(), testing::ElementsAre(4, 5));
  cache.insert(6, -6, 100);
  EXPECT_THAT(keys(), testing::ElementsAre(6));
}

}  // namespace
}  // namespace pipewright

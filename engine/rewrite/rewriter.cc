#include "engine/rewrite/rewriter.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <ranges>

#include "engine/rewrite/liveness.h"
#include "pipewright/error.h"
#include "proto/settings.h"
#include "proto/vocabulary.h"

namespace pipewright {
namespace {

struct KnownRule {
  std::string_view name;
  Rule* on_cpu;
  Rule* on_gpu = nullptr;
};
constexpr KnownRule kRules[] = {{"product", match_product, match_product},
                                {"cross_entropy", match_cross_entropy, match_gpu_cross_entropy},
                                {"embedding", match_embedding, match_embedding},
                                {"convolution", match_convolution},
                                {"batch_norm", match_batch_norm},
                                {"attention", match_attention},
                                {"norm", match_norm, match_gpu_norm},
                                {"dropout", match_dropout, match_gpu_dropout},
                                {"activation", match_activation, match_gpu_activation}};

// Autocast may have given the recorded operators another dtype than their inputs have.
bool keeps_dtype(const Graph& graph, const Node& last, const Rewrite& rewrite) {
  return graph.type(result_of(last)).dtype == graph.type(rewrite.inputs[0]).dtype;
}

// Returns the node that the kernel is for.
const Node& apply(Graph& graph, Node& last, const Rewrite& rewrite, std::string_view rule) {
  const auto index = static_cast<int>((rewrite.place != nullptr ? rewrite.place : &last) - graph.nodes.data());
  Node& node = graph.nodes[index];
  Digest signature = Digest(last.signature).add(rule);
  for (const ValueId input : rewrite.inputs) graph.type(input).add_to(signature);

  const ValueId result = rewrite.place == &last ? last.outputs[0] : result_of(last);
  last.inputs.clear();
  if (rewrite.place != &last) last.outputs = {kNoValue};
  node.outputs[0] = result;
  graph.values[result].index = index;
  node.inputs = rewrite.inputs;
  node.writes.clear();
  node.signature = signature.value();
  return node;
}

}  // namespace

std::vector<NamedRule> rules_of(const proto::Config& config) {
  std::vector<NamedRule> rules;
  for (const auto& [name, on_cpu, on_gpu] : kRules) {
    if (Rule* match = config.device() == proto::Config::GPU ? on_gpu : on_cpu) rules.push_back({name, match});
  }
  for (const std::string_view word :
       absl::StrSplit(config.skip_rewrites(), absl::ByAnyChar(" +,"), absl::SkipEmpty())) {
    const auto named = [&](const auto& rule) { return proto::same_name(rule.name, word); };
    if (std::ranges::none_of(kRules, named)) {
      const auto append_name = [](std::string* text, const KnownRule& rule) { *text += rule.name; };
      throw Error(absl::StrCat("config: skip_rewrites names ", proto::quote(word),
                               ", which is no rewrite. Choose among ", absl::StrJoin(kRules, ", ", append_name), "."));
    }
    std::erase_if(rules, named);
  }
  if (!config.rewrites()) rules.clear();
  return rules;
}

// From the last node to the first, so that a pattern is taken whole before its parts are looked at.
absl::flat_hash_map<const Node*, Kernel> rewrite(Graph& graph, std::span<const NamedRule> rules, bool may_draw) {
  absl::flat_hash_map<const Node*, Kernel> kernels;
  const Matcher matcher(graph, live_nodes(graph), may_draw);
  live_nodes(graph, [&](int index) {
    Node& node = graph.nodes[index];
    if (node.op == nullptr || kernels.contains(&node)) return;
    for (const auto& [name, match] : rules) {
      std::optional<Rewrite> found = match(matcher, node);
      if (found && (found->casts || keeps_dtype(graph, node, *found))) {
        const Node& replaced = apply(graph, node, *found, name);
        kernels[&replaced] = std::move(found->kernel);
        return;
      }
    }
  });
  return kernels;
}

}  // namespace pipewright

#include "passes/fusion.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <ranges>

#include "ir/builder.h"
#include "passes/liveness.h"
#include "pipewright/error.h"
#include "proto/settings.h"
#include "proto/vocabulary.h"

namespace pipewright {
namespace {

// A rewrite without rules is made by another pass.
struct KnownRule {
  std::string_view name;
  Rule* on_cpu = nullptr;
  Rule* on_gpu = nullptr;
  std::string_view alias;  // A config may also use this name.
};
constexpr KnownRule kRules[] = {{.name = kLinear, .alias = "product"},
                                {kProjections},
                                {"cross_entropy", match_cross_entropy, match_cross_entropy},
                                {"embedding", match_embedding, match_embedding},
                                {"convolution", match_convolution},
                                {"batch_norm", match_batch_norm},
                                {"attention", match_attention, match_gpu_attention},
                                {"norm"},
                                {"dropout"},
                                {"activation"},
                                {kRowPrograms},
                                {kResiduals},
                                {kDeadRows}};

void apply(Graph& graph, const Node& last, Rewrite rewrite, std::string_view rule) {
  const Node& place = rewrite.place != nullptr ? *rewrite.place : last;
  rewrite.kernel.name = absl::StrCat("fused::", rule);
  rewrite.kernel.replaces = place.name();
  Digest signature = Digest(last.signature).add(rule);
  for (const ValueId input : rewrite.inputs) graph.type(input).add_to(signature);
  Node fused{.kernel = std::make_shared<const Kernel>(std::move(rewrite.kernel)),
             .inputs = rewrite.inputs,
             .outputs = rewrite.outputs.empty() ? ValueIds{result_of(last)} : rewrite.outputs,
             .grad_mode = last.grad_mode,
             .signature = signature.value()};
  GraphBuilder(graph).replace(static_cast<int>(&place - graph.nodes.data()), std::move(fused));
}

}  // namespace

std::vector<NamedRule> rules_of(const proto::Config& config) {
  std::vector<NamedRule> rules;
  for (const KnownRule& rule : kRules)
    rules.push_back({rule.name, config.device() == proto::Config::GPU ? rule.on_gpu : rule.on_cpu});
  for (const std::string_view word :
       absl::StrSplit(config.skip_rewrites(), absl::ByAnyChar(" +,"), absl::SkipEmpty())) {
    const KnownRule* named = std::ranges::find_if(kRules, [&](const KnownRule& rule) {
      return proto::same_name(rule.name, word) || (!rule.alias.empty() && proto::same_name(rule.alias, word));
    });
    if (named == std::end(kRules)) {
      const auto append_name = [](std::string* text, const KnownRule& rule) { *text += rule.name; };
      throw Error(absl::StrCat("config: skip_rewrites names ", proto::quote(word),
                               ", which is no rewrite. Choose among ", absl::StrJoin(kRules, ", ", append_name), "."));
    }
    std::erase_if(rules, [&](const NamedRule& rule) { return rule.name == named->name; });
  }
  // A region that starts between a residual sum and its norm has one input, and one that starts anywhere else has two.
  if (config.recompute() == proto::Config::Recompute::ALWAYS)
    std::erase_if(rules, [](const NamedRule& rule) { return rule.name == kResiduals; });
  if (!config.rewrites()) rules.clear();
  return rules;
}

// The walk goes from the last node to the first, so that a pattern is taken whole before its parts are looked at.
void fuse(Graph& graph, std::span<const NamedRule> rules, bool may_draw) {
  const Matcher matcher(graph, may_draw);
  for_each_live_node(graph, [&](int index) {
    const Node& node = graph.nodes[index];
    if (node.op == nullptr || node.autocast || hides_write(graph, node)) return;
    for (const auto& [name, match] : rules) {
      std::optional<Rewrite> found = match != nullptr ? match(matcher, node) : std::nullopt;
      if (found) return apply(graph, node, *std::move(found), name);
    }
  });
  eliminate_dead_code(graph);
}

}  // namespace pipewright

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <span>
#include <vector>

#include "proto/units.h"
#include "report/page.h"
#include "report/sections.h"
#include "report/spans.h"
#include "scheduler/markup.h"

namespace pipewright {
namespace {

using Modules = std::span<const proto::Plan::Module* const>;
using Span = proto::Run::Span;

constexpr size_t kShortList = 4;
constexpr size_t kLongList = 12;
constexpr int kDeepestFold = 8;

// Returns the first `depth` parts of a path: "h.0" of "h.0.attn" at depth 2.
std::string_view prefix(std::string_view path, int depth) {
  for (size_t i = 0; i < path.size(); ++i) {
    if (path[i] == '.' && --depth == 0) return path.substr(0, i);
  }
  return path;
}

std::string line(std::string_view name, Modules modules) {
  double seconds = 0;
  int64_t bytes = 0;
  for (const proto::Plan::Module* module : modules) {
    seconds += module->seconds();
    bytes += module->parameter_bytes();
  }
  return absl::StrFormat("<span class=\"module\"><code>%s</code><small>%s%s, %s</small></span>",
                         name.empty() ? "(root)" : escape_markup(name),
                         std::ranges::any_of(modules, &proto::Plan::Module::tied) ? "tied, " : "",
                         format_duration(seconds), proto::format_bytes(bytes));
}

std::string folded(std::string_view summary, std::string_view inside) {
  return absl::StrCat("<details><summary>", summary, "</summary>", inside, "</details>");
}

// Groups the neighbours that agree in the first `depth` parts of their paths.
std::vector<Modules> groups_of(Modules modules, int depth) {
  std::vector<Modules> groups;
  while (!modules.empty()) {
    const auto end = std::ranges::find_if(modules, [&](const proto::Plan::Module* module) {
      return prefix(module->path(), depth) != prefix(modules[0]->path(), depth);
    });
    modules = modules.subspan(groups.emplace_back(modules.begin(), end).size());
  }
  return groups;
}

// Returns a range such as "h.3 … h.7".
std::string range_of(Modules modules, int depth) {
  const std::string_view first = prefix(modules.front()->path(), depth);
  const std::string_view last = prefix(modules.back()->path(), depth);
  return first == last ? std::string(first) : absl::StrCat(first, " … ", last);
}

// A list of layers runs across stages, so a stage's part of it is named by its range.
std::string name_of(Modules group, int depth) {
  const std::string_view path = group[0]->path();
  const size_t child = prefix(path, depth).size() + 1;
  return range_of(group, child < path.size() && absl::ascii_isdigit(path[child]) ? depth + 1 : depth);
}

// Goes down the module tree until there is enough to see, and folds what lies below that.
std::string module_list(Modules modules, int depth) {
  std::string html;
  if (modules.size() <= kShortList || depth > kDeepestFold) {
    for (const auto& module : modules) html += line(module->path(), {&module, 1});
    return html;
  }
  const std::vector<Modules> groups = groups_of(modules, depth);
  if (groups.size() == 1) return module_list(modules, depth + 1);
  for (const Modules group : groups) {
    const std::string inside = module_list(group, depth + 1);
    html += group.size() == 1 ? inside : folded(line(name_of(group, depth), group), inside);
  }
  return groups.size() <= kLongList ? html : folded(line(range_of(modules, depth), modules), html);
}

// The totals run over all microbatches and replicas.
struct Totals {
  int microbatches = 0;
  double forward = 0;
  double backward = 0;
};

std::vector<Totals> totals_by_stage(const proto::Run& run, int stages) {
  std::vector<Totals> totals(stages);
  for (const proto::Run::Rank& rank : run.ranks()) {
    for (const Span& span : rank.spans()) {
      const std::optional<Action> action = action_of(span);
      if (!action) continue;
      Totals& total = totals.at(action->stage);
      const bool is_forward = action->direction() == Direction::kForward;
      total.microbatches += is_forward;
      (is_forward ? total.forward : total.backward) += span.finish() - span.start();
    }
  }
  return totals;
}

std::string time_cell(double predicted, double total, int microbatches) {
  if (microbatches == 0) return format_duration(predicted);
  const double mean = total / microbatches;
  return absl::StrCat(format_duration(predicted), "<br>", deviation(mean, predicted), " <b>", format_duration(mean),
                      "</b>");
}

}  // namespace

std::string stages_section(const proto::Plan& plan, const proto::Run* measured) {
  const std::vector<Totals> totals =
      totals_by_stage(measured ? *measured : proto::Run::default_instance(), plan.stages_size());
  std::string html = absl::StrCat(
      "<h2>Stages</h2>\n<p>Times and kept activations are for one microbatch.",
      measured ? " The measured mean is in bold, below the prediction." : "", "</p>\n<table class=\"stages\">\n",
      header_row({"stage", "partition", "forward", "backward", "keeps", "parameters", "modules"}));
  for (int i = 0; i < plan.stages_size(); ++i) {
    const proto::Plan::Stage& stage = plan.stages(i);
    const std::vector<const proto::Plan::Module*> modules(stage.modules().pointer_begin(),
                                                          stage.modules().pointer_end());
    const double backward = stage.backward_input_seconds() + stage.backward_weight_seconds();
    html += table_row(
        {absl::StrCat(i), absl::StrCat(stage.partition()),
         time_cell(stage.forward_seconds(), totals[i].forward, totals[i].microbatches),
         time_cell(backward, totals[i].backward, totals[i].microbatches),
         proto::format_bytes(stage.bytes().kept()) + (stage.recompute() ? "<br><small>recomputes</small>" : ""),
         proto::format_bytes(stage.parameter_bytes()), module_list(modules, 1)});
  }
  return html + "</table>\n";
}

}  // namespace pipewright

#include "engine/loss/joined_outputs.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <ranges>

#include "engine/loss/terms.h"
#include "pipewright/error.h"

namespace pipewright {

Tail tail_of_outputs(JoinedLoss function, RandomKey random, std::span<Recording* const> microbatches) {
  Tail tail{.function = std::move(function)};
  tail.recording.random = random;
  Digest form;
  for (const auto& [name, value] : microbatches.front()->graph.outputs) {
    const TensorType& type = microbatches.front()->graph.type(value);
    const Tail::Input input{tail.recording.builder().add_source(Value::Source::kGradient, 0, type),
                            type.sizes.empty() ? Spread() : Spread::rows(0)};
    tail.pools.push_back(input);
    tail.totals.push_back(input);
    tail.names.push_back(name);
    form.add(name).add(type.sizes.size()).add_all(at::IntArrayRef(type.sizes).slice(type.sizes.empty() ? 0 : 1));
  }
  for (Recording* microbatch : microbatches) {
    const Graph& graph = microbatch->graph;
    if (!std::ranges::equal(std::views::keys(graph.outputs), tail.names) || tail.names.empty())
      throw Error("train_step was given a loss of the outputs, so every microbatch must return the same ones.");
    begin_terms(*microbatch, std::vector(tail.names.size(), static_cast<double>(microbatch->rows)));
    for (int pool = 0; const auto& [name, value] : graph.outputs) {
      at::DimVector& joined = tail.recording.graph.values[pool].type.sizes;
      const at::IntArrayRef sizes = graph.type(value).sizes;
      if (sizes.size() != joined.size() || (!sizes.empty() && sizes.slice(1) != at::IntArrayRef(joined).slice(1))) {
        throw Error(absl::StrCat("output '", name, "' is ", graph.type(value).to_string(),
                                 " in one microbatch, and cannot be joined with the others along axis 0. Pad it."));
      }
      if (!sizes.empty() && microbatch != microbatches.front()) joined[0] += sizes[0];
      add_term(*microbatch, value, {1, pool++, true});
    }
    tail.part.rows += microbatch->rows;
  }
  tail.part.form = form.value();
  tail.part.items = static_cast<double>(tail.part.rows);
  tail.part.totals.assign(tail.totals.size(), {{}, tail.part.items});
  return tail;
}

}  // namespace pipewright

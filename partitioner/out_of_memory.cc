#include "partitioner/out_of_memory.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <vector>

#include "partitioner/expectations.h"
#include "partitioner/placement.h"
#include "proto/settings.h"
#include "proto/units.h"

namespace pipewright {
namespace {

using proto::format_bytes;

std::string largest_parameter(const proto::Plan& plan, int partition) {
  const Placement placement(plan);
  const proto::Plan::Parameter* largest = nullptr;
  for (int index = 0; const proto::Plan::Parameter& parameter : plan.parameters()) {
    const bool larger = largest == nullptr || parameter.bytes() > largest->bytes();
    if (placement.holds(partition, index++) && larger && !parameter.names().empty()) largest = &parameter;
  }
  if (largest == nullptr) return "";
  return absl::StrFormat("; its largest parameter is %s, of %s", proto::quote(largest->names(0)),
                         format_bytes(largest->bytes()));
}

}  // namespace

std::string explain_out_of_memory(const proto::Plan& leanest, const proto::Trace& trace,
                                  const proto::Config& resolved) {
  const auto fullest = std::ranges::max_element(leanest.memory(), {}, peak_bytes);
  const auto partition = static_cast<int>(fullest - leanest.memory().begin());
  const int64_t state = fullest->parameters() + fullest->gradients() + fullest->optimizer();
  const std::string needed = format_bytes(peak_bytes(*fullest), /*round_up=*/true);

  std::vector<std::string> remedies = {"more partitions"};
  if (fullest->activations() > state && !trace.depends_on_microbatches())
    remedies.insert(remedies.begin(), "more microbatches");
  if (fullest->known() > std::max(state, fullest->activations()))
    remedies = {trace.forwards_first() ? "a smaller batch" : "a smaller batch with `accumulate`"};
  if (state < leanest.memory_limit()) {
    if (resolved.recompute() == proto::Config::Recompute::NEVER) remedies.emplace_back("recompute=auto");
    if (resolved.pipeline() == proto::Config::SIMPLE) remedies.emplace_back("pipeline=auto");
  }
  if (state > fullest->activations() + fullest->known()) {
    if (leanest.replicas() > resolved.sharded_data_parallel_degree())
      remedies.emplace_back("a higher sharded_data_parallel_degree");
    remedies.emplace_back("a higher tensor_parallel_degree");
  }
  if (!resolved.assign().empty()) remedies.emplace_back("fewer pins");

  return absl::StrFormat(
      "no plan fits in %s, %s. The leanest needs %s on partition %d: %s for parameters, gradients and optimizer state, "
      "%s for activations, and %s for the batch and buffers%s. It would fit with memory_limit=%s. To need less, try "
      "%s.",
      format_bytes(leanest.memory_limit()),
      resolved.has_memory_limit() ? "the memory_limit" : "a rank's share of the device's memory", needed, partition,
      format_bytes(state), format_bytes(fullest->activations()), format_bytes(fullest->known()),
      largest_parameter(leanest, partition), absl::StrReplaceAll(needed, {{" ", ""}}),
      absl::StrJoin(remedies, ", or "));
}

}  // namespace pipewright

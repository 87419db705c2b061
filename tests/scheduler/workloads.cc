#include "tests/scheduler/workloads.h"

#include <absl/strings/str_cat.h>

namespace pipewright {

std::vector<Link> chain(int stages) {
  std::vector<Link> links;
  for (int stage = 1; stage < stages; ++stage) links.push_back({stage - 1, stage});
  return links;
}

Workload Even::workload(const std::vector<Link>& links) const {
  std::vector<Workload::Stage> stages;
  for (int stage = 0; stage < ranks * virtual_stages; ++stage) {
    stages.push_back({rank_of_stage(order, stage, ranks), costs.forward / virtual_stages,
                      costs.backward_input / virtual_stages, costs.backward_weight / virtual_stages, costs.bytes});
  }
  std::vector<Workload::Transfer> transfers;
  for (const Link link : links) {
    const Workload::Message message{stages[link.from].rank == stages[link.to].rank ? 0 : latency};
    transfers.push_back({link, message, message});
  }
  return {ranks, stages, transfers, microbatches};
}

std::vector<std::string> lines(const Schedule& schedule, bool with_messages) {
  std::vector<std::string> text;
  for (const std::vector<Action>& actions : schedule.ranks) {
    std::string& line = text.emplace_back();
    for (const Action& action : actions) {
      if (with_messages || action.peer < 0) absl::StrAppend(&line, line.empty() ? "" : " ", to_string(action));
    }
  }
  return text;
}

}  // namespace pipewright

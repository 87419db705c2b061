#pragma once

#include <string>
#include <vector>

#include "scheduler/generators.h"

namespace pipewright {

std::vector<Link> chain(int stages);

// Equal stages, which share each rank's `costs` among them. `latency` is between ranks.
struct Even {
  Order order;
  int ranks;
  int microbatches;
  int virtual_stages = 1;
  Workload::Stage costs = {.forward = 1, .backward_input = 1, .backward_weight = 1};
  double latency = 0;

  Workload workload() const { return workload(chain(ranks * virtual_stages)); }
  Workload workload(const std::vector<Link>& links) const;
};

// A line for each rank.
std::vector<std::string> lines(const Schedule& schedule, bool with_messages = true);

}  // namespace pipewright

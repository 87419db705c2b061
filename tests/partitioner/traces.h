// Small traces, and plans of them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

struct Layer {
  std::string module;       // uses the parameter "<module>.weight"; none if empty
  std::vector<int> inputs;  // earlier layers
  double seconds = 1;       // for each of its forward and two backwards
  int64_t parameter_bytes = 1024;
  int64_t output_bytes = 0;
  int64_t kept_bytes = 0;
  std::string tied_to;  // the earlier module whose parameter it shares
};

// Layers "h.0", "h.1" and so on, each of which reads the one before.
std::vector<Layer> chain(int layers);
proto::Trace trace_of(const std::vector<Layer>& layers);

// For a job of one replica. `config` is in Protobuf's text format.
proto::Plan plan_of(const proto::Trace& trace, int partitions, std::string_view config = "");
// The message of the Error that planning throws; empty if it throws none.
std::string refusal_of(const proto::Trace& trace, int partitions, std::string_view config = "");
std::string pin(std::string_view module, int partition);

// A word for each parameter, with a digit for each entry of its stages: "02 0 1 2" has the first on stages 0 and 2.
std::string stages_of(const proto::Plan& plan);

}  // namespace pipewright

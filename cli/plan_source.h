// These functions give `pipewright plan` its trace, and check that the trace can answer for the config.
#pragma once

#include <string>

#include "proto/trace.pb.h"

namespace pipewright::cli {

struct ModelRequest {
  std::string folder_or_hub_name;
  int64_t sequence_length;
  int64_t batch_size;
  int ranks;
};

// Has the Python package build the model from its config.json, and trace it.
proto::Trace trace_model(const ModelRequest& request, const proto::Config& config);

// Returns the config with the trace's settings under it, and prices the trace for the config's hardware. Throws an
// Error if the config asks for what the trace was not recorded with.
proto::Config reconcile(proto::Trace& trace, const proto::Config& config);

}  // namespace pipewright::cli

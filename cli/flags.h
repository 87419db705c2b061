// This file declares the flags that several commands share, and checks of their values.
#pragma once

#include <absl/flags/declare.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "proto/config.pb.h"

ABSL_DECLARE_FLAG(std::optional<int>, n);
ABSL_DECLARE_FLAG(std::string, config);
ABSL_DECLARE_FLAG(std::string, output);
ABSL_DECLARE_FLAG(bool, json);
ABSL_DECLARE_FLAG(std::string, model);
ABSL_DECLARE_FLAG(std::optional<int>, batch_size);
ABSL_DECLARE_FLAG(std::optional<int>, sequence_length);

namespace pipewright::cli {

// Returns the config that --config names or holds.
proto::Config read_config();

// Returns `value` if it is from 1 to `most`. Otherwise it throws an Error, in which `why` follows the upper limit.
int64_t within(std::string_view flag, int64_t value, int64_t most, std::string_view why = "");

}  // namespace pipewright::cli

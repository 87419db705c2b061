// A config may use some names that config.proto lacks. A name that the message has is never looked up here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "proto/settings.h"

namespace pipewright::proto {

// Ignores case and word breaks: bucket_cap_mb, bucket-cap-mb and bucketCapMb are one name.
bool same_name(std::string_view a, std::string_view b);

// These return the field or enum value that an alias stands for, or else the argument.
std::string_view unalias_key(std::string_view key);
std::string_view unalias_value(std::string_view field, std::string_view value);

// Returns whether `key` is for a feature that Pipewright lacks. If so, any `value` that asks for the feature is an
// Error.
bool is_unused_feature(std::string_view key, std::string_view value);
// Returns the settings inside SageMaker's {"enabled": true, "parameters": {...}}, or inside the `distribution` that
// holds that.
Settings unwrap(Settings settings);
// Returns the aliases, and the keys of missing features.
std::vector<std::string> other_keys();

}  // namespace pipewright::proto

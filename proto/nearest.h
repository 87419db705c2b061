#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace pipewright::proto {

// Returns the name that `typed` most likely stands for, or nothing if none is close.
std::optional<std::string> nearest(std::string_view typed, std::span<const std::string> names);

}  // namespace pipewright::proto

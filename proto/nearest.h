#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace pipewright::proto {

// The name that `typed` most likely stands for. Nothing if none is close.
std::optional<std::string> nearest(std::string_view typed, std::span<const std::string> names);

}  // namespace pipewright::proto

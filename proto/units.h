// These functions parse and format amounts as people write them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace pipewright::proto {

// Parses "12GiB", "1.5 GB", "800M" (as MiB) or "4096", in any letter case. Returns nothing for other text, or for less
// than a byte.
std::optional<int64_t> parse_bytes(std::string_view text);
// Returns text such as "3.0 MiB".
std::string format_bytes(int64_t bytes, bool round_up = false);
// Returns text such as "12.3 ms".
std::string format_seconds(double seconds);

}  // namespace pipewright::proto

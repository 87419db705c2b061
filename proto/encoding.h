// This file decodes text as editors and shells save it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace pipewright::proto {

// Returns `bytes` as UTF-8 with plain line ends and no byte-order mark. Reads UTF-16 that starts with such a mark.
// Returns nothing if the bytes are not text.
std::optional<std::string> decode_text(std::string_view bytes);

}  // namespace pipewright::proto

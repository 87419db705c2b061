// Text as editors and shells save it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace pipewright::proto {

// `bytes` as UTF-8 with plain line ends and no byte-order mark. Reads UTF-16 that starts with such a mark.
// Nothing if the bytes are not text.
std::optional<std::string> decode_text(std::string_view bytes);

}  // namespace pipewright::proto

#include "scheduler/markup.h"

#include <absl/strings/str_replace.h>

#include <algorithm>
#include <bit>
#include <cstdint>

namespace pipewright {
namespace {

// Returns the length in bytes of the first character, or 0 if it is not UTF-8 or XML forbids it.
size_t character_length(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t length = std::countl_one(lead);
  if (length == 0) return lead >= ' ' && lead != 0x7F ? 1 : 0;
  if (length == 1 || length > std::min<size_t>(4, text.size())) return 0;
  uint32_t code = lead & (0x7F >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3F);
  }
  constexpr uint32_t kLeastOfLength[] = {0, 0, 0xA0, 0x800, 0x10000};
  const bool is_reserved = (code >= 0xD800 && code <= 0xDFFF) || code == 0xFFFE || code == 0xFFFF || code > 0x10FFFF;
  return code < kLeastOfLength[length] || is_reserved ? 0 : length;
}

}  // namespace

std::string escape_markup(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const size_t length = character_length(text);
    valid += length == 0 ? "\uFFFD" : text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return absl::StrReplaceAll(valid, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace pipewright

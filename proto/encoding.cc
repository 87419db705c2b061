#include "proto/encoding.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>

namespace pipewright::proto {
namespace {

std::optional<std::string> from_utf16(std::string_view bytes) {
  if (bytes.size() % 2 != 0) return std::nullopt;
  const size_t high = bytes[0] == '\xFE' ? 0 : 1;
  std::u16string units;
  for (size_t i = 0; i < bytes.size(); i += 2) {
    units +=
        static_cast<char16_t>(static_cast<uint8_t>(bytes[i + high]) << 8 | static_cast<uint8_t>(bytes[i + 1 - high]));
  }
  try {
    // The path class is the standard library's only converter that is not deprecated.
    return std::filesystem::path(units).string();
  } catch (const std::filesystem::filesystem_error&) {
    return std::nullopt;
  }
}

bool is_binary(char byte) { return absl::ascii_iscntrl(byte) && !absl::ascii_isspace(byte); }

}  // namespace

std::optional<std::string> decode_text(std::string_view bytes) {
  std::optional<std::string> text(bytes);
  if (absl::StartsWith(bytes, "\xFF\xFE") || absl::StartsWith(bytes, "\xFE\xFF")) text = from_utf16(bytes);
  if (!text || std::ranges::any_of(*text, is_binary)) return std::nullopt;
  return absl::StrReplaceAll(*text, {{"\r\n", "\n"}, {"\r", "\n"}, {"\uFEFF", ""}});
}

}  // namespace pipewright::proto

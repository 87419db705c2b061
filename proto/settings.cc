#include "proto/settings.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include <algorithm>

namespace pipewright::proto {
namespace {

constexpr size_t kNone = std::string_view::npos;

bool is_quote(char c) { return c == '"' || c == '\''; }

// The next of `wanted` that is not inside quotes. A quote ends with its line at the latest.
size_t find_unquoted(std::string_view text, std::string_view wanted, size_t from = 0) {
  char open = 0;
  for (size_t i = from; i < text.size(); ++i) {
    if (open == 0 && absl::StrContains(wanted, text[i])) return i;
    if (text[i] == open || text[i] == '\n') {
      open = 0;
    } else if (open != 0 && text[i] == '\\') {
      ++i;
    } else if (open == 0 && is_quote(text[i])) {
      open = text[i];
    }
  }
  return kNone;
}

// Overwrites #, // and /* */ comments with spaces, so that lines keep their numbers. A comment starts a word.
std::string blank_comments(std::string text) {
  for (size_t i = 0; (i = find_unquoted(text, "#/", i)) != kNone; ++i) {
    if (i > 0 && !absl::StrContains(" \t\n,;{[", text[i - 1])) continue;
    const std::string_view rest = std::string_view(text).substr(i);
    size_t length = 0;
    if (rest.starts_with('#') || rest.starts_with("//")) length = std::min(rest.find('\n'), rest.size());
    if (rest.starts_with("/*")) {
      const size_t close = rest.find("*/", 2);
      if (close == kNone) break;
      length = close + 2;
    }
    for (size_t j = i; j < i + length; ++j) text[j] = text[j] == '\n' ? '\n' : ' ';
  }
  return text;
}

std::string unquote(std::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  const bool quoted = text.size() >= 2 && is_quote(text.front()) && text.front() == text.back();
  return std::string(quoted ? text.substr(1, text.size() - 2) : text);
}

Settings read_pairs(std::string_view text) {
  Settings settings;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    for (size_t begin = 0, end = 0; begin < line.size(); begin = end + 1) {
      end = std::min(find_unquoted(line, ",;", begin), line.size());
      const std::string_view pair = absl::StripAsciiWhitespace(line.substr(begin, end - begin));
      if (pair.empty()) continue;
      const size_t equals = pair.find('=');
      if (equals == kNone) {
        throw SettingError(number, absl::StrCat("expected key=value, but found ", quote(pair),
                                                ". Write it like partitions=2,ddp=true."));
      }
      settings.push_back({unquote(pair.substr(0, equals)), number, unquote(pair.substr(equals + 1))});
    }
  }
  return settings;
}

Settings read_json_or_dict(std::string_view text) {
  try {
    return read_json(text);
  } catch (const SettingError& as_json) {
    try {
      return read_text_format(text);
    } catch (const SettingError& as_dict) {
      throw as_dict.line() > as_json.line() ? as_dict : as_json;  // The reader that got further knows better.
    }
  }
}

}  // namespace

Settings read_settings(std::string_view text) {
  const std::string code = blank_comments(std::string(text));
  const std::string_view start = absl::StripLeadingAsciiWhitespace(code);
  if (start.starts_with('{')) return read_json_or_dict(code);
  const size_t mark = start.find_first_of("=:{<");
  return mark == kNone || start[mark] == '=' ? read_pairs(code) : read_text_format(code);
}

std::string quote(std::string_view typed) {
  constexpr size_t kLongest = 60;
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(typed.substr(0, kLongest)), typed.size() > kLongest ? "..." : "",
                      "\"");
}

}  // namespace pipewright::proto

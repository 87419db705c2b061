#include "proto/settings.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>

namespace pipewright::proto {
namespace {

constexpr size_t kNone = std::string_view::npos;

bool is_quote(char c) { return c == '"' || c == '\''; }

// Bytes past ASCII count as letters, since most are parts of letters.
bool is_letter(char c) { return absl::ascii_isalnum(c) || !absl::ascii_isascii(c); }

// Finds the next character of `wanted` that is not inside quotes. A quote starts a word, and ends with its line at the
// latest.
size_t find_unquoted(std::string_view text, std::string_view wanted, size_t from = 0) {
  char open = 0;
  for (size_t i = from; i < text.size(); ++i) {
    if (open == 0 && absl::StrContains(wanted, text[i])) return i;
    if (text[i] == open || text[i] == '\n') {
      open = 0;
    } else if (open != 0 && text[i] == '\\') {
      ++i;
    } else if (open == 0 && is_quote(text[i]) && (i == from || !is_letter(text[i - 1]))) {
      open = text[i];
    }
  }
  return kNone;
}

// Undoes a word processor's quotes and spaces. Those inside plain quotes or inside a word belong to a name, and stay.
std::string straighten(std::string_view text) {
  constexpr std::pair<std::string_view, std::string_view> kPlain[] = {
      {"\u200B", ""}, {"\u00A0", " "}, {"\u2018", "'"}, {"\u2019", "'"}, {"\u201C", "\""}, {"\u201D", "\""}};
  const auto typographic_at = [&](size_t i) {
    return std::ranges::find_if(kPlain, [&](const auto& pair) { return text.substr(i).starts_with(pair.first); });
  };
  std::string result;
  size_t done = 0;
  for (size_t i = 0; (i = find_unquoted(text, "\xC2\xE2", i)) != kNone; ++i) {
    const auto* found = typographic_at(i);
    if (found == std::end(kPlain)) continue;
    result += text.substr(done, i - done);
    done = i + found->first.size();
    const bool in_word = found->second == "'" && !result.empty() && is_letter(result.back()) && done < text.size() &&
                         is_letter(text[done]) && typographic_at(done) == std::end(kPlain);
    result += in_word ? found->first : found->second;
    i = done - 1;
  }
  return result += text.substr(done);
}

// Overwrites comments with spaces, so that lines keep their numbers. #, // and /* start a word, and ; starts a line.
std::string blank_comments(std::string text) {
  const auto starts_line = [&](size_t i) {
    while (i > 0 && absl::ascii_isblank(text[i - 1])) --i;
    return i == 0 || text[i - 1] == '\n';
  };
  for (size_t i = 0; (i = find_unquoted(text, "#/;", i)) != kNone; ++i) {
    if (i > 0 && !absl::StrContains(" \t\n,;{[", text[i - 1])) continue;
    const std::string_view rest = std::string_view(text).substr(i);
    size_t length = 0;
    if (rest.starts_with('#') || rest.starts_with("//") || (rest.starts_with(';') && starts_line(i)))
      length = std::min(rest.find('\n'), rest.size());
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
      const std::string_view value = absl::StripAsciiWhitespace(pair.substr(equals + 1));
      if (find_unquoted(value, "=", value.find_first_of(" \t")) != kNone && !is_quote(value.front())) {
        throw SettingError(number, absl::StrCat(quote(pair),
                                                " looks like two settings. Put a comma between them, or "
                                                "the value in quotes."));
      }
      settings.push_back({unquote(pair.substr(0, equals)), number, unquote(value)});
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
  const std::string code = blank_comments(straighten(text));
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

std::string quote_some(std::span<const std::string> names) {
  constexpr size_t kShown = 3;
  const auto append = [](std::string* text, const std::string& name) { *text += quote(name); };
  return absl::StrCat(absl::StrJoin(names.first(std::min(names.size(), kShown)), ", ", append),
                      names.size() > kShown ? absl::StrCat(" and ", names.size() - kShown, " more") : "");
}

}  // namespace pipewright::proto

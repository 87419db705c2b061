// Every text form of a config is read into settings: keys and values as typed, not yet matched to fields.
//
// Protobuf's own text and JSON parsers match as they go, and so would turn down aliases, lower-case enum values and
// keys that are harmless at one value. Only its tokenizer is used here.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pipewright/error.h"

namespace pipewright::proto {

// A setting is `key: value` or `key { members }`. A list gives one setting per item, and a null gives none.
struct Setting {
  std::string key;
  int line = 0;  // Lines count from 1, and 0 means that the line is unknown.
  std::string value{};
  bool is_group = false;
  std::vector<Setting> members{};
};
using Settings = std::vector<Setting>;

class SettingError : public Error {
 public:
  SettingError(int line, const std::string& message) : Error(message), line_(line) {}
  int line() const { return line_; }

 private:
  int line_;
};

inline constexpr int kMaxNesting = 16;

// Detects the format from the text itself.
Settings read_settings(std::string_view text);

Settings read_json(std::string_view text);
// Also reads a Python dict, which differs only in its quoted keys and outer braces.
Settings read_text_format(std::string_view text);

// Returns the typed text in quotes, made safe and short enough for a message.
std::string quote(std::string_view typed);
// Quotes the first few names, and counts the rest.
std::string quote_some(std::span<const std::string> names);

}  // namespace pipewright::proto

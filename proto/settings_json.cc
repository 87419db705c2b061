#include <absl/strings/str_cat.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "proto/settings.h"

namespace pipewright::proto {

// Listens to the parser instead of walking its result, which has neither line numbers nor repeated keys.
Settings read_json(std::string_view text) {
  using Json = nlohmann::json;
  using Event = Json::parse_event_t;

  std::istringstream stream{std::string(text)};
  size_t counted = 0;
  int line = 1;
  const auto line_at = [&](size_t offset) {
    for (; counted < std::min(offset, text.size()); ++counted) line += text[counted] == '\n';
    return line;
  };

  struct Object {
    Setting group;
    Setting next;  // The parser is reading the value of this key.
  };
  std::vector<Object> open(1);
  const auto listen = [&](int depth, Event event, const Json& parsed) {
    if (depth > kMaxNesting) throw SettingError(line, "the JSON is nested too deeply to be a config.");
    Setting next = open.back().next;
    if (event == Event::key) {
      open.back().next = {parsed.get<std::string>(), line_at(static_cast<size_t>(stream.tellg()))};
    } else if (event == Event::value && !parsed.is_null()) {
      next.value = parsed.is_string() ? parsed.get<std::string>() : parsed.dump();
      open.back().group.members.push_back(std::move(next));
    } else if (event == Event::object_start) {
      next.is_group = true;
      next.line = line_at(static_cast<size_t>(stream.tellg()));
      open.push_back({.group = std::move(next)});
    } else if (event == Event::object_end) {
      Setting group = std::move(open.back().group);
      open.pop_back();
      open.back().group.members.push_back(std::move(group));
    }
    return true;
  };

  try {
    std::ignore = Json::parse(stream, listen, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::parse_error& error) {
    const std::string_view what = error.what();
    throw SettingError(line_at(error.byte - 1),
                       absl::StrCat("this is not valid JSON: ", what.substr(what.find(": ") + 2), "."));
  } catch (const Json::out_of_range&) {
    throw SettingError(line, "a number is too large.");
  }
  return std::move(open.front().group.members.front().members);
}

}  // namespace pipewright::proto

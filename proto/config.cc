#include "proto/config.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <google/protobuf/text_format.h>

#include "pipewright/error.h"
#include "proto/encoding.h"
#include "proto/fields.h"
#include "proto/file_bytes.h"
#include "proto/ranges.h"
#include "proto/settings.h"
#include "proto/vocabulary.h"

namespace pipewright::proto {
namespace {

constexpr size_t kLargestConfig = 1 << 20;

// `source` is what an error calls the text. A line number is added where there is more than one line.
Config from_text(std::string_view text, std::string_view source) {
  Config config;
  absl::flat_hash_set<std::string> pinned;
  int line = 0;
  try {
    for (const Setting& setting : unwrap(read_settings(text))) {
      line = setting.line;
      apply(setting, config);
      // Each setting is checked alone, so that many pins do not take quadratic time.
      Config alone;
      apply(setting, alone);
      const bool pinned_twice = !alone.assign().empty() && !pinned.insert(alone.assign(0).module()).second;
      check_ranges(pinned_twice ? config : alone);
    }
  } catch (const Error& error) {
    if (const auto* located = dynamic_cast<const SettingError*>(&error)) line = located->line();
    throw Error(absl::StrCat(source, absl::StrContains(text, '\n') ? absl::StrCat(":", line) : "", ": ", error.what()));
  }
  return config;
}

}  // namespace

Config parse_config(std::string_view text) {
  if (text.size() > kLargestConfig)
    throw Error("config: over 1 MiB is too large for a config. Is this the right text?");
  const std::optional<std::string> decoded = decode_text(text);
  if (!decoded) throw Error("config: this is not text. Read a binary config from its file, with load_config.");
  return from_text(*decoded, "config");
}

Config load_config(const std::filesystem::path& file) {
  const std::string bytes = read_file(file, kLargestConfig >> 20, "config file", "Is this the right path?");
  const std::optional<std::string> text = decode_text(bytes);
  // A short binary message can consist of printable bytes, and text is often saved as .pb.
  const std::string extension = absl::AsciiStrToLower(file.extension().string());
  const bool named_binary = extension == ".pb" || extension == ".binpb";
  if (bytes.empty() && !named_binary) throw Error(file.string() + ": the file is empty. For all defaults, write {}.");
  Config config;
  const bool is_message = (!text || named_binary) && config.ParseFromString(bytes);
  if (text && !(is_message && config.unknown_fields().empty())) return from_text(*text, file.string());
  try {
    if (!is_message)
      throw Error("this is neither text nor a whole binary config. Save it as UTF-8, or write it again.");
    check_ranges(config);
  } catch (const Error& error) {
    throw Error(absl::StrCat(file.string(), ": ", error.what()));
  }
  return config;
}

void set_field(Config& config, std::string_view key, std::string_view value) {
  try {
    Config change;
    apply({.key = std::string(key), .value = std::string(value)}, change);
    Config changed = config;
    changed.MergeFrom(change);
    check_ranges(changed);
    config = std::move(changed);
  } catch (const Error& error) {
    throw Error(absl::StrCat("config: ", error.what()));
  }
}

std::string to_settings(const Config& config) {
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  Config::GetReflection()->ListFields(config, &fields);
  std::vector<std::string> settings;
  for (const google::protobuf::FieldDescriptor* field : fields) {
    const std::string_view name = field->name();
    if (field->is_repeated() || name == "plan_file" || name == "report_dir" || name == "hardware") continue;
    std::string value;
    google::protobuf::TextFormat::PrintFieldValueToString(config, field, -1, &value);
    if (field->enum_type() != nullptr) absl::AsciiStrToLower(&value);
    settings.push_back(absl::StrCat(name, "=", absl::StrReplaceAll(value, {{"\"", ""}, {" ", ""}, {",", "+"}})));
  }
  for (const Config::Pin& pin : config.assign())
    settings.push_back(absl::StrCat("assign=", absl::Utf8SafeCEscape(pin.module()), ":", pin.partition()));
  return absl::StrJoin(settings, ",");
}

std::string to_string(const Config& config) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  std::ignore = printer.PrintToString(config, &text);  // Writing to a string cannot fail.
  absl::StripTrailingAsciiWhitespace(&text);
  return text;
}

}  // namespace pipewright::proto

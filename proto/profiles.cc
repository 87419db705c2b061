#include "proto/profiles.h"

#include <absl/log/absl_check.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <span>

#include "pipewright/error.h"
#include "proto/files.h"
#include "proto/settings.h"

namespace pipewright::proto {
namespace {

struct BuiltIn {
  std::string_view name;
  std::string_view text;

  Hardware parse() const {
    Hardware hardware;
    ABSL_CHECK(google::protobuf::TextFormat::ParseFromString(text, &hardware)) << name;
    return hardware;
  }
};

// The nominal core comes first, and the oldest GPU second.
constexpr BuiltIn kBuiltIn[] = {
#include "proto/profiles.inc"
};

}  // namespace

Hardware find_hardware(std::string_view name_or_file) {
  std::vector<std::string_view> names;
  for (const BuiltIn& profile : kBuiltIn) {
    if (absl::EqualsIgnoreCase(names.emplace_back(profile.name), name_or_file)) return profile.parse();
  }
  if (std::error_code error; std::filesystem::exists(name_or_file, error)) return load_hardware(name_or_file);
  throw Error(absl::StrCat("hardware: ", quote(name_or_file), " is neither a file nor one of ",
                           absl::StrJoin(names, ", "),
                           ". `pipewright calibrate` writes a profile of the machine that it runs on."));
}

const Hardware& nominal_core() {
  static const Hardware& core = *new Hardware(kBuiltIn[0].parse());
  return core;
}

Hardware hardware_of_gpu(std::string_view name) {
  const std::vector<std::string> words = absl::StrSplit(absl::AsciiStrToLower(name), absl::ByAnyChar(" -"));
  for (const BuiltIn& profile : std::span(kBuiltIn).subspan(1)) {
    if (std::ranges::count(words, profile.name) > 0) return profile.parse();
  }
  Hardware hardware = kBuiltIn[1].parse();
  hardware.set_source(
      absl::StrCat("assumed to be those of an ", hardware.name(), ", so the times are only proportions"));
  hardware.set_name(name);
  hardware.clear_memory();
  hardware.clear_peaks();
  return hardware;
}

}  // namespace pipewright::proto

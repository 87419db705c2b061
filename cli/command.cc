#include "cli/command.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <algorithm>

#include "pipewright/error.h"
#include "proto/nearest.h"

namespace pipewright::cli {
namespace {

// Returns a flag as the user types it: -n, --batch-size. Abseil's own parser is not used, because it has no dashes in
// names, has no subcommands and does not stop at the first operand.
std::string spelling(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of('-'), name.size()));
  return absl::StrCat(name.size() == 1 ? "-" : "--", absl::StrReplaceAll(name, {{"_", "-"}}));
}

void print_help(const Command& command) {
  absl::PrintF("%s.\n\nUsage: pipewright %s %s\n\n%s\n%s", command.summary, command.name, command.usage,
               command.details, command.flags.empty() ? "" : "\nFlags:\n");
  for (const auto& [flag, placeholder] : command.flags) {
    const std::string fallback = flag->IsOfType<bool>() ? "" : flag->DefaultValue();
    absl::PrintF("  %-28s%s%s\n", absl::StrCat(spelling(flag->Name()), " ", placeholder), flag->Help(),
                 fallback.empty() ? "" : absl::StrCat(" (default: ", fallback, ")"));
  }
}

absl::CommandLineFlag& find_flag(const Command& command, const std::string& name) {
  std::vector<std::string> names;
  for (const auto& [flag, placeholder] : command.flags) {
    if (names.emplace_back(spelling(flag->Name())) == name) return *flag;
  }
  throw Error(absl::StrCat(command.name, " has no flag ", name, ".", suggestion(name, names), " See `pipewright ",
                           command.name, " --help`."));
}

}  // namespace

int run(const Command& command, std::span<const std::string> all) {
  Arguments arguments{.all = {all.begin(), all.end()}};
  auto next = all.begin() + 1;
  while (next != all.end() && (next->starts_with('-') || command.flags_follow_operands)) {
    const std::string& word = *next++;
    if (!word.starts_with('-')) {
      arguments.operands.push_back(word);
      continue;
    }
    if (word == "--") break;
    const size_t equals = word.find('=');
    const std::string name = spelling(word.substr(0, equals));
    if (name == "--help" || name == "-h") {
      print_help(command);
      return 0;
    }
    absl::CommandLineFlag& flag = find_flag(command, name);
    const bool is_joined = equals != std::string::npos;
    const bool takes_next = !is_joined && !flag.IsOfType<bool>();
    if (takes_next && (next == all.end() || next->starts_with("--"))) {
      throw Error(absl::StrCat(name, " needs a value. It is the ", flag.Help(), "."));
    }
    const std::string value = is_joined ? word.substr(equals + 1) : takes_next ? *next++ : "true";
    if (std::string reason; value.empty() || !flag.ParseFrom(value, &reason)) {
      throw Error(absl::StrCat(name, " cannot be \"", value, "\". It is the ", flag.Help(), "."));
    }
  }
  arguments.operands.insert(arguments.operands.end(), next, all.end());
  return command.run(arguments);
}

std::string suggestion(std::string_view typed, std::span<const std::string> names) {
  const std::optional<std::string> meant = proto::nearest(typed, names);
  return meant ? absl::StrCat(" Did you mean ", *meant, "?") : "";
}

}  // namespace pipewright::cli

// These functions read a config and check it against a job. Every failure is an Error that names the field and the
// remedy.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "proto/config.pb.h"

namespace pipewright::proto {

// Parses "key=value,key=value", Protobuf's text format or JSON.
Config parse_config(std::string_view text);
// Reads a file that holds one of those forms, or the binary message.
Config load_config(const std::filesystem::path& file);
// Replaces the value of a field. "assign" instead adds a pin, written MODULE:PARTITION. An Error changes nothing.
void set_field(Config& config, std::string_view key, std::string_view value);
// Returns text that parse_config reads back. Equal configs give equal text in every process.
std::string to_string(const Config& config);

// Checks the config as a whole for a job of `ranks` ranks, and sets every field that was left out and has a fixed
// default.
// Under layout=auto the result has the ranks in one pipeline, which holds until the planner has chosen.
Config resolve(const Config& config, int ranks);

// Returns the settings as "key=value,key=value", which parse_config reads back. Pins are included, and paths are not.
std::string to_settings(const Config& config);
// Returns the settings that a recorded graph depends on, with their defaults.
Config recording_settings(const Config& config);

std::vector<int> divisors_of(int number);

int replicas_of(const Config& resolved, int ranks);
// Returns advice on a resolved config that is legal but slow. More microbatches are advised only if `may_cut_more`.
std::vector<std::string> warnings(const Config& resolved, bool may_cut_more = true);

}  // namespace pipewright::proto

// Hugging Face publishes a GPT-2 as weights beside a config.json with its sizes. These functions handle that form.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "models/gpt2.h"

namespace pipewright::cli {

// Returns nullopt if there is no config.json. Throws an Error if it describes a model that models::Gpt2 cannot compute.
std::optional<models::Gpt2Options> read_gpt2_config(const std::filesystem::path& weights_file_or_folder);
// Returns whether `pipewright train` last trained these weights on ids that are bytes, as those of text are.
bool has_learnt_bytes(const std::filesystem::path& weights_file_or_folder);
// Writes config.json, keeping the other keys of the one that came with `first_weights`. That path may be empty.
void write_gpt2_config(const std::filesystem::path& folder, const models::Gpt2Options& options,
                       const std::filesystem::path& first_weights, bool learnt_bytes);

// Renames a tensor for LoadOptions::rename. It drops the prefix and the attention masks that GPT2LMHeadModel may store,
// and gives the head the name of the embedding that it is tied to.
std::string gpt2_name(const std::string& name_in_file);

}  // namespace pipewright::cli

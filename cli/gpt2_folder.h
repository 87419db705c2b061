// A GPT-2 as Hugging Face publishes it: weights, and beside them a config.json with its sizes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "models/gpt2.h"

namespace pipewright::cli {

// Nothing if there is no config.json. An Error if it describes something that models::Gpt2 does not compute.
std::optional<models::Gpt2Options> read_gpt2_config(const std::filesystem::path& weights_file_or_folder);
// It keeps the other keys of the one that came with `first_weights`, which may be empty.
void write_gpt2_config(const std::filesystem::path& folder, const models::Gpt2Options& options,
                       const std::filesystem::path& first_weights);

// For LoadOptions::rename. Drops the prefix, the tied head and the attention masks that GPT2LMHeadModel may store.
std::string gpt2_name(const std::string& name_in_file);

}  // namespace pipewright::cli

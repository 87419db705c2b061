// A GPT-2 as Hugging Face publishes it: weights, and beside them a config.json with its sizes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "models/gpt2.h"

namespace pipewright::cli {

// Nothing if there is no config.json. An Error if it describes something that models::Gpt2 does not compute.
std::optional<models::Gpt2Options> read_gpt2_config(const std::filesystem::path& weights_file_or_folder);
// Whether `pipewright train` last trained these weights on ids that are bytes, as those of text are.
bool has_learnt_bytes(const std::filesystem::path& weights_file_or_folder);
// It keeps the other keys of the one that came with `first_weights`, which may be empty.
void write_gpt2_config(const std::filesystem::path& folder, const models::Gpt2Options& options,
                       const std::filesystem::path& first_weights, bool learnt_bytes);

// For LoadOptions::rename. Drops the prefix and the attention masks that GPT2LMHeadModel may store, and gives the head
// the name of the embedding that it is tied to.
std::string gpt2_name(const std::string& name_in_file);

}  // namespace pipewright::cli

#include "cli/gpt2_folder.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include <nlohmann/json.hpp>

#include "checkpoint/file.h"
#include "pipewright/error.h"
#include "proto/file_bytes.h"

namespace pipewright::cli {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kFile = "config.json";
constexpr const char* kLearntBytes = "pipewright_ids_are_bytes";

// Returns the settings that models::Gpt2 cannot vary. transformers assumes the same values for keys that are left out.
json fixed_settings() {
  return {{"model_type", "gpt2"},       {"activation_function", "gelu_new"},        {"layer_norm_epsilon", 1e-5},
          {"scale_attn_weights", true}, {"scale_attn_by_inverse_layer_idx", false}, {"tie_word_embeddings", true}};
}

// Returns the path of the weights' config.json, or an empty path if there is none.
fs::path config_beside(const fs::path& weights) {
  std::error_code error;
  const fs::path file = (fs::is_directory(weights, error) ? weights : weights.parent_path()) / kFile;
  return !weights.empty() && fs::exists(file, error) ? file : fs::path();
}

json read_json(const fs::path& file) {
  return json::parse(InputFile(file).read_all(1 << 24), nullptr, false, /*ignore_comments=*/true);
}

}  // namespace

std::optional<models::Gpt2Options> read_gpt2_config(const fs::path& weights_file_or_folder) {
  const fs::path file = config_beside(weights_file_or_folder);
  if (file.empty()) return std::nullopt;
  const auto refusal = [&](const auto&... why) { return Error(absl::StrCat(file.string(), why...)); };

  const json config = read_json(file);
  if (!config.is_object()) throw refusal(" is not a JSON object. Copy or download it again.");
  const json fixed = fixed_settings();
  for (const auto& [key, value] : fixed.items()) {
    if (!config.contains(key) || config[key] == value) continue;
    throw refusal(" has ", key, " ", config[key].dump().substr(0, 80), ", but train's GPT-2 has ", value.dump(),
                  ". For another model, write a program that calls load_weights.");
  }
  const auto size = [&](const char* key, int64_t most) {
    const json value = config.value(key, json());
    if (!value.is_number_integer() || value < 1 || value > most)
      throw refusal(" needs ", key, " as a whole number from 1 to ", most, ".");
    return value.get<int64_t>();
  };
  const json dropout = config.value("resid_pdrop", json(0.1));
  if (!dropout.is_number() || dropout < 0 || dropout >= 1)
    throw refusal(" needs resid_pdrop as a number from 0 to below 1.");
  for (const char* key : {"attn_pdrop", "embd_pdrop"}) {
    if (config.value(key, dropout) != dropout)
      throw refusal(" has another ", key,
                    " than resid_pdrop, but train's GPT-2 has one rate of dropout. Make them equal.");
  }
  const models::Gpt2Options options{.vocabulary = size("vocab_size", 1 << 22),
                                    .positions = size("n_positions", 1 << 22),
                                    .width = size("n_embd", 1 << 16),
                                    .layers = size("n_layer", 1 << 12),
                                    .heads = size("n_head", 1 << 12),
                                    .dropout = dropout.get<double>()};
  if (options.width % options.heads != 0) throw refusal(" has an n_head that does not divide n_embd.");
  return options;
}

bool has_learnt_bytes(const fs::path& weights_file_or_folder) {
  const fs::path file = config_beside(weights_file_or_folder);
  return !file.empty() && read_json(file).value(kLearntBytes, json()) == true;
}

void write_gpt2_config(const fs::path& folder, const models::Gpt2Options& options, const fs::path& first_weights,
                       bool learnt_bytes) {
  const fs::path first = config_beside(first_weights);
  json config = first.empty() ? json::object() : read_json(first);
  // The weights are saved in fp32, whatever they came in.
  for (const char* key : {"dtype", "torch_dtype"}) config.erase(key);
  config[kLearntBytes] = learnt_bytes;
  config.update(fixed_settings());
  config.update({{"architectures", {"GPT2LMHeadModel"}},
                 {"vocab_size", options.vocabulary},
                 {"n_positions", options.positions},
                 {"n_embd", options.width},
                 {"n_layer", options.layers},
                 {"n_head", options.heads}});
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) config[key] = options.dropout;
  proto::write_file(folder / kFile, config.dump(2) + "\n");
}

std::string gpt2_name(const std::string& name_in_file) {
  const std::string_view name = absl::StripPrefix(name_in_file, "transformer.");
  if (name == "lm_head.weight") return "wte.weight";
  const bool unused = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
  return unused ? "" : std::string(name);
}

}  // namespace pipewright::cli

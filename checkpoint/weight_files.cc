#include "checkpoint/weight_files.h"

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "pipewright/error.h"
#include "proto/settings.h"

namespace pipewright {
namespace {

namespace fs = std::filesystem;

FileTensors open_file(const fs::path& file) { return open_safetensors(std::make_shared<InputFile>(file)); }

FileTensors open_shards(const fs::path& index) {
  const auto json =
      nlohmann::json::parse(InputFile(index).read_all(kLongestHeader), nullptr, false, /*ignore_comments=*/true);
  if (!json.contains("weight_map") || !json["weight_map"].is_object()) {
    throw Error(absl::StrCat(index.string(), " is not JSON with a weight_map. Copy or download it again."));
  }
  std::map<std::string, FileTensors> shards;
  FileTensors tensors;
  for (const auto& [name, value] : json["weight_map"].items()) {
    const std::string shard = value.is_string() ? value.get<std::string>() : "";
    if (shard.empty() || shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      throw Error(absl::StrCat(index.string(), " puts ", proto::quote(name), " in ", proto::quote(shard),
                               ". A shard must be a file in the index's own folder."));
    }
    if (!shards.contains(shard)) shards[shard] = open_file(index.parent_path() / shard);
    const auto found = shards[shard].find(name);
    if (found == shards[shard].end()) {
      throw Error(absl::StrCat(index.string(), " puts ", proto::quote(name), " in ", proto::quote(shard),
                               ", which lacks it. Are they of different models?"));
    }
    tensors.insert(*found);
  }
  return tensors;
}

fs::path find_weights(const fs::path& folder) {
  std::error_code error;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (fs::exists(folder / name, error)) return folder / name;
  }
  std::vector<fs::path> indices;
  std::vector<fs::path> files;
  for (const fs::path& file : fs::directory_iterator(folder, error)) {
    if (file.string().ends_with(".safetensors.index.json")) indices.push_back(file);
    if (file.extension() == ".safetensors" && !file.filename().string().starts_with("._")) files.push_back(file);
  }
  const std::vector<fs::path>& found = indices.empty() ? files : indices;
  if (found.size() == 1) return found.front();
  throw Error(absl::StrCat(
      folder.string(), found.empty() ? " has no .safetensors file. A pytorch_model.bin must be converted first; for a "
                                       "folder of checkpoints, use resume or `pipewright checkpoint export`."
                                     : " has several .safetensors files, and no one index of them. Name the file."));
}

}  // namespace

FileTensors open_weights(const fs::path& file_or_folder) {
  std::error_code error;
  const fs::path file = fs::is_directory(file_or_folder, error) ? find_weights(file_or_folder) : file_or_folder;
  return file.extension() == ".json" ? open_shards(file) : open_file(file);
}

}  // namespace pipewright

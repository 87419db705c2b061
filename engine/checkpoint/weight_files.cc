#include "engine/checkpoint/weight_files.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include <ranges>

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

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  const auto append = [](std::string* text, const std::string& name) { *text += proto::quote(name); };
  return absl::StrCat(absl::StrJoin(std::span(names).first(std::min(names.size(), kShown)), ", ", append),
                      names.size() > kShown ? absl::StrCat(" and ", names.size() - kShown, " more") : "");
}

void check_fits(const FileTensor& stored, const std::string& name, const at::Tensor& tensor) {
  const TensorType theirs = stored.type();
  const TensorType ours = TensorType::of(tensor);
  const auto kind = [](at::ScalarType dtype) { return std::pair(at::isFloatingType(dtype), at::isComplexType(dtype)); };
  if (theirs.sizes == ours.sizes && kind(theirs.dtype) == kind(ours.dtype)) return;
  const bool transposed =
      theirs.sizes != ours.sizes && std::ranges::equal(theirs.sizes, std::views::reverse(ours.sizes));
  throw Error(absl::StrCat(stored.path().string(), " has '", name, "' as ", theirs.to_string(),
                           ", but the module's is ", ours.to_string(),
                           transposed ? ". The module keeps it transposed; give it the file's layout."
                                      : ". Build the module with the sizes of the one that was saved."));
}

}  // namespace

FileTensors open_weights(const fs::path& file_or_folder) {
  std::error_code error;
  const fs::path file = fs::is_directory(file_or_folder, error) ? find_weights(file_or_folder) : file_or_folder;
  return file.extension() == ".json" ? open_shards(file) : open_file(file);
}

WeightMatch match_weights(const ModelTensors& model, const FileTensors& tensors, const LoadOptions& options,
                          std::string_view where) {
  std::map<std::string, const FileTensors::value_type*> renamed;
  for (const auto& entry : tensors) {
    const std::string name = options.rename ? options.rename(entry.first) : entry.first;
    if (name.empty() || renamed.emplace(name, &entry).second) continue;
    throw Error(absl::StrCat(where, ": rename turns both ", some_of({renamed[name]->first, entry.first}), " into '",
                             name, "'. Leave one out."));
  }

  WeightMatch match;
  const auto take = [&](const ModelTensors::Entry& entry) {
    std::optional<FileTensor> first;
    for (const std::string& name : entry.names) {
      const auto found = renamed.extract(name);
      if (found.empty()) continue;
      const FileTensor& stored = found.mapped()->second;
      check_fits(stored, name, entry.tensor);
      if (!first) {
        first = stored;
      } else if (!at::equal(first->read(stored.type()), stored.read(stored.type()))) {
        throw Error(absl::StrCat(where, " has different weights for ", some_of(entry.names),
                                 ", which the module ties. Untie them, or leave one out with rename."));
      }
    }
    if (!first && !model.is_transient(entry)) match.report.missing.push_back(entry.name());
    return first;
  };
  std::ranges::transform(model.parameters(), std::back_inserter(match.parameters), take);
  std::ranges::transform(model.buffers(), std::back_inserter(match.buffers), take);
  auto& [missing, unexpected] = match.report;
  for (const auto& [name, entry] : renamed) unexpected.push_back(entry->first);

  if (options.strict && !(missing.empty() && unexpected.empty())) {
    throw Error(absl::StrCat(
        where, " does not fit the module.", missing.empty() ? "" : absl::StrCat(" It lacks ", some_of(missing), "."),
        unexpected.empty() ? "" : absl::StrCat(" The module has no ", some_of(unexpected), "."),
        " To load weights into another module, use load_weights with `rename`, or without `strict`."));
  }
  return match;
}

}  // namespace pipewright

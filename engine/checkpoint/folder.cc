#include "engine/checkpoint/folder.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <optional>

namespace pipewright {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "checkpoint-";
constexpr std::string_view kDraft = ".partial";
constexpr std::string_view kManifest = "manifest.pb";
constexpr std::string_view kWeights = "weights/";
constexpr int64_t kLargestManifest = int64_t{1} << 30;

std::string name_of(int64_t number) { return absl::StrFormat("%s%06d", kPrefix, number); }

// Only for the very spelling that we write, so that a folder of someone else's is never deleted.
std::optional<int64_t> number_of(const fs::path& path, std::string_view suffix = "") {
  const std::string name = path.filename().string();
  uint32_t number = 0;
  const bool ours = absl::SimpleAtoi(absl::StripSuffix(absl::StripPrefix(name, kPrefix), suffix), &number) &&
                    name == absl::StrCat(name_of(number), suffix);
  return ours ? std::optional<int64_t>(number) : std::nullopt;
}

std::vector<fs::path> list(const fs::path& folder, std::string_view suffix) {
  std::vector<fs::path> found;
  std::error_code error;
  for (const fs::path& path : fs::directory_iterator(folder, error)) {
    if (number_of(path, suffix)) found.push_back(path);
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error(absl::StrCat("cannot list the checkpoints in ", folder.string(), ": ", error.message(),
                             ". Name a folder that this user may read."));
  }
  std::ranges::sort(found, std::greater(), [&](const fs::path& path) { return number_of(path, suffix); });
  return found;
}

void delete_drafts(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::path& draft : list(folder, kDraft)) fs::remove_all(draft, ignored);
}

template <class Read>
auto or_damage(Read read) {
  try {
    return read();
  } catch (const Error& error) {
    throw Damage(error.what());
  }
}

}  // namespace

std::vector<fs::path> checkpoints_at(const fs::path& folder) {
  return is_checkpoint(folder) ? std::vector{folder} : list(folder, "");
}

bool is_checkpoint(const fs::path& path) {
  std::error_code error;
  return fs::exists(path / kManifest, error) || fs::exists(part_file(path, 0), error);
}

fs::path begin_checkpoint(const fs::path& folder) {
  if (is_checkpoint(folder)) {
    throw Error(
        absl::StrCat(folder.string(), " is itself a checkpoint. Save into the folder that holds it, or another."));
  }
  delete_drafts(folder);
  const std::vector<fs::path> earlier = checkpoints_at(folder);
  fs::path draft = folder / absl::StrCat(name_of(earlier.empty() ? 1 : number_of(earlier.front()).value() + 1), kDraft);
  if (std::error_code error; !fs::create_directories(draft, error)) {
    throw Error(absl::StrCat("cannot make ", draft.string(), ": ", error ? error.message() : "it is there already",
                             ". Use a folder that is writable and has room."));
  }
  if (earlier.empty()) flush_folder(folder / "..");
  return draft;
}

fs::path part_file(const fs::path& checkpoint, int index) {
  return checkpoint / absl::StrFormat("part-%05d.safetensors", index);
}

void commit_checkpoint(const fs::path& draft, const proto::Checkpoint& manifest, int keep, const Damaged& damaged) {
  proto::SealedCheckpoint sealed;
  sealed.set_contents(manifest.SerializeAsString());
  sealed.set_crc32c(static_cast<uint32_t>(absl::ComputeCrc32c(sealed.contents())));
  OutputFile file(draft / kManifest);
  file.append(sealed.SerializeAsString());
  file.finish();
  rename_durably(draft, fs::path(draft).replace_extension());

  for (const fs::path& old : checkpoints_at(draft.parent_path())) {
    if (keep == 0) {
      rename_durably(old, absl::StrCat(old.string(), kDraft));
    } else if (!damaged.contains(fs::weakly_canonical(old))) {
      --keep;
    }
  }
  delete_drafts(draft.parent_path());
}

proto::Checkpoint read_manifest(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kManifest;
  proto::SealedCheckpoint sealed;
  proto::Checkpoint manifest;
  const bool whole =
      sealed.ParseFromString(or_damage([&] { return InputFile(path, false).read_all(kLargestManifest); })) &&
      static_cast<uint32_t>(absl::ComputeCrc32c(sealed.contents())) == sealed.crc32c() &&
      manifest.ParseFromString(sealed.contents()) && manifest.format() >= 1;
  if (!whole) throw Damage(absl::StrCat(path.string(), " is cut off or has been altered."));
  if (manifest.format() > kCheckpointFormat) {
    throw Error(absl::StrFormat("%s has format %d, and this version of Pipewright reads format %d. Upgrade Pipewright.",
                                checkpoint.string(), manifest.format(), kCheckpointFormat));
  }
  return manifest;
}

void verify_part(const fs::path& checkpoint, const proto::Checkpoint& manifest, int index) {
  const proto::Checkpoint::Part& part = manifest.parts(index);
  or_damage([&] {
    const InputFile file(part_file(checkpoint, index), false);
    if (file.size() != part.bytes()) {
      throw Error(absl::StrCat(file.path().string(), file.size() < part.bytes() ? " is cut off" : " has been altered",
                               ": it has ", file.size(), " bytes, not ", part.bytes(), "."));
    }
    if (file.checksum() != part.crc32c())
      throw Error(absl::StrCat(file.path().string(), " has been altered: its checksum differs."));
  });
}

FileTensors open_parts(const fs::path& checkpoint, const proto::Checkpoint& manifest) {
  FileTensors tensors;
  for (int index = 0; index < manifest.parts_size(); ++index) {
    tensors.merge(
        or_damage([&] { return open_safetensors(std::make_shared<InputFile>(part_file(checkpoint, index), false)); }));
  }
  return tensors;
}

std::string weight_key(std::string_view name) { return absl::StrCat(kWeights, name); }

std::string state_key(int optimizer, std::string_view tensor, std::string_view parameter) {
  return absl::StrCat("optimizers/", optimizer, "/", tensor, "/", parameter);
}

FileTensors weights_among(const FileTensors& tensors) {
  FileTensors weights;
  for (const auto& [key, tensor] : tensors) {
    if (key.starts_with(kWeights)) weights.emplace(key.substr(kWeights.size()), tensor);
  }
  return weights;
}

}  // namespace pipewright

#include "checkpoint/format.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

namespace pipewright {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWeights = "weights/";
constexpr int64_t kLargestManifest = int64_t{1} << 30;

template <class Read>
auto or_damage(Read read) {
  try {
    return read();
  } catch (const Error& error) {
    throw Damage(error.what());
  }
}

}  // namespace

fs::path manifest_file(const fs::path& checkpoint) { return checkpoint / "manifest.pb"; }

fs::path part_file(const fs::path& checkpoint, int index) {
  return checkpoint / absl::StrFormat("part-%05d.safetensors", index);
}

void write_manifest(const fs::path& checkpoint, const proto::Checkpoint& manifest) {
  proto::SealedCheckpoint sealed;
  sealed.set_contents(manifest.SerializeAsString());
  sealed.set_crc32c(static_cast<uint32_t>(absl::ComputeCrc32c(sealed.contents())));
  OutputFile file(manifest_file(checkpoint));
  file.append(sealed.SerializeAsString());
  file.finish();
}

proto::Checkpoint read_manifest(const fs::path& checkpoint) {
  const fs::path path = manifest_file(checkpoint);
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

void verify_part(const fs::path& checkpoint, int index, const proto::Checkpoint::Part& expected) {
  or_damage([&] {
    const InputFile file(part_file(checkpoint, index), false);
    if (file.size() != expected.bytes()) {
      throw Error(absl::StrCat(file.path().string(),
                               file.size() < expected.bytes() ? " is cut off" : " has been altered", ": it has ",
                               file.size(), " bytes, not ", expected.bytes(), "."));
    }
    if (file.checksum() != expected.crc32c())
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

std::string global_state_key(int optimizer, std::string_view tree, std::string_view tensor, int partition) {
  return state_key(optimizer, absl::StrCat(tree, tensor), absl::StrCat(partition));
}

FileTensors weights_among(const FileTensors& tensors) {
  FileTensors weights;
  for (const auto& [key, tensor] : tensors) {
    if (key.starts_with(kWeights)) weights.emplace(key.substr(kWeights.size()), tensor);
  }
  return weights;
}

}  // namespace pipewright

// A folder of checkpoints:
//
//   checkpoint-000007/manifest.pb, part-00000.safetensors, part-00001.safetensors, ...
//   checkpoint-000008.partial/     being written or deleted; never read
//
// A checkpoint gets its name only when all its files are on the disk, and loses it before any is deleted. So whatever
// has such a name was whole once, and if it is not now, it has been damaged.
#pragma once

#include <filesystem>
#include <set>
#include <vector>

#include "engine/checkpoint/safetensors.h"
#include "pipewright/error.h"
#include "proto/checkpoint.pb.h"

namespace pipewright {

inline constexpr int kCheckpointFormat = 1;

// A file of a checkpoint is missing, unreadable, cut off or altered. The message names it.
class Damage : public Error {
 public:
  using Error::Error;
};

// The checkpoints in which `resume` has found damage, by their canonical paths.
using Damaged = std::set<std::filesystem::path>;

// Those in the folder, the newest first; or the one that it is. None if it does not exist.
std::vector<std::filesystem::path> checkpoints_at(const std::filesystem::path& folder);
bool is_checkpoint(const std::filesystem::path& path);

// Makes an empty draft of the next checkpoint, and deletes the drafts that earlier tries left.
std::filesystem::path begin_checkpoint(const std::filesystem::path& folder);
std::filesystem::path part_file(const std::filesystem::path& checkpoint, int index);
// Makes the draft count, and then deletes those that are older than `keep` whole ones.
void commit_checkpoint(const std::filesystem::path& draft, const proto::Checkpoint& manifest, int keep,
                       const Damaged& damaged);

// These throw Damage. For a later format, the first throws a plain Error.
proto::Checkpoint read_manifest(const std::filesystem::path& checkpoint);
void verify_part(const std::filesystem::path& checkpoint, const proto::Checkpoint& manifest, int index);
// Those of all parts, under the keys below.
FileTensors open_parts(const std::filesystem::path& checkpoint, const proto::Checkpoint& manifest);

std::string weight_key(std::string_view name);
std::string state_key(int optimizer, std::string_view tensor, std::string_view parameter);
// The parameters and buffers among a checkpoint's tensors, under their own names.
FileTensors weights_among(const FileTensors& tensors);

}  // namespace pipewright

// These functions manage a folder of checkpoints, which other programs may use too:
//
//   checkpoint-000007/manifest.pb, part-00000.safetensors, ..., .pipewright-checkpoint-000007
//   checkpoint-000008.partial/     is being written or deleted, and is never read
//
// A checkpoint gets its name only when all its files have been read back, and loses it before any is deleted. So
// whatever has such a name was whole once, and if it is not now, it has been damaged.
//
// A name proves nothing about who wrote a folder. The empty marker file does: it is made first and deleted last, and it
// repeats the folder's number, so that a copy under another number is the user's. In format 1 the manifest's checksum
// is the proof. Even in a folder of ours, only files with our names are deleted.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/format.h"

namespace pipewright {

// The set holds the checkpoints in which `resume` has found damage, by their canonical paths.
using Damaged = std::set<std::filesystem::path>;

// Returns whether the folder has the manifest, the first part or the marker of a checkpoint.
bool is_checkpoint(const std::filesystem::path& path);
// Returns the checkpoints in the folder, the newest first, or the folder itself if it is a checkpoint. A folder that
// does not exist has none.
std::vector<std::filesystem::path> checkpoints_at(const std::filesystem::path& folder);
// Call for a folder without checkpoints. Returns a sentence that names whatever looks like saved weights there, or "".
std::string describe_foreign_checkpoints(const std::filesystem::path& folder);

// Makes an empty draft of the next checkpoint, and deletes the drafts that earlier tries left.
std::filesystem::path begin_checkpoint(const std::filesystem::path& folder);
// Adds the manifest, reads the draft back and gives it its final name. Then it deletes the checkpoints that are older
// than the newest `keep` whole ones.
void commit_checkpoint(const std::filesystem::path& draft, const proto::Checkpoint& manifest, int keep,
                       const Damaged& damaged);
// Deletes the draft. It never throws, and does nothing after a commit.
void discard_draft(const std::filesystem::path& draft);

}  // namespace pipewright

// One checkpoint consists of the files manifest.pb, part-00000.safetensors and so on. proto/checkpoint.proto describes
// them.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/safetensors.h"
#include "pipewright/error.h"
#include "proto/checkpoint.pb.h"

namespace pipewright {

inline constexpr int kCheckpointFormat = 3;
// A checkpoint that leaves out no weights needs only this format, which earlier releases can read too.
inline constexpr int kWholeCheckpointFormat = 2;

// Damage is thrown if a file of a checkpoint is missing, unreadable, cut off or altered. The message names the file.
class Damage : public Error {
 public:
  using Error::Error;
};

// An OpenCheckpoint is a checkpoint whose files have been verified.
struct OpenCheckpoint {
  std::filesystem::path path;
  proto::Checkpoint manifest;
  FileTensors tensors;
};

std::filesystem::path manifest_file(const std::filesystem::path& checkpoint);
std::filesystem::path part_file(const std::filesystem::path& checkpoint, int index);

void write_manifest(const std::filesystem::path& checkpoint, const proto::Checkpoint& manifest);

// These three throw Damage. For a later format, the first throws a plain Error.
proto::Checkpoint read_manifest(const std::filesystem::path& checkpoint);
void verify_part(const std::filesystem::path& checkpoint, int index, const proto::Checkpoint::Part& expected);
// Returns the tensors of all parts, under the keys below.
FileTensors open_parts(const std::filesystem::path& checkpoint, const proto::Checkpoint& manifest);

std::string weight_key(std::string_view name);
std::string state_key(int optimizer, std::string_view tensor, std::string_view parameter);
// `tree` is "groups" or "rest".
std::string global_state_key(int optimizer, std::string_view tree, std::string_view tensor, int partition);
// Returns the parameters and buffers among a checkpoint's tensors, under their own names.
FileTensors weights_among(const FileTensors& tensors);

}  // namespace pipewright

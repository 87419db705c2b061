// The ranks write their parts of one checkpoint, each on its own, and rank 0 commits it when all have read theirs back.
#pragma once

#include <optional>
#include <span>

#include "checkpoint/folder.h"
#include "engine/transport/group.h"
#include "launcher/failure.h"

namespace pipewright {

// A draft is a checkpoint that has been begun, with all that rank 0 needs to commit it.
struct Draft {
  std::filesystem::path path;
  proto::Checkpoint manifest;  // It lacks the parts.
  int keep;
  Damaged damaged;
};

// A rank that cannot write goes on as if it could, since others may need its shards. Its failure comes out of `commit`.
class CheckpointWriter {
 public:
  CheckpointWriter(Group& ranks, const Draft& draft, std::span<const NamedType> tensors);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  // Frees the disk of a draft that was not committed.
  ~CheckpointWriter();

  // Takes each of the tensors, in their order.
  void append(const at::Tensor& tensor);
  // Returns the same on every rank: nothing, or the first failure. The call is collective, and throws only if a link
  // breaks.
  [[nodiscard]] std::optional<Blame> commit();

 private:
  void attempt(absl::FunctionRef<void()> work);

  Group& ranks_;
  const Draft& draft_;
  std::optional<SafetensorsWriter> part_;
  std::string failure_;
};

}  // namespace pipewright

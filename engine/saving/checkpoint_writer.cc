#include "engine/saving/checkpoint_writer.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "engine/transport/collectives.h"

namespace pipewright {

CheckpointWriter::CheckpointWriter(Group& ranks, const Draft& draft, std::span<const NamedType> tensors)
    : ranks_(ranks), draft_(draft) {
  attempt([&] {
    if (std::error_code error; !std::filesystem::exists(draft.path, error)) {
      throw Error(absl::StrCat("this rank cannot see ", draft.path.string(),
                               ", which rank 0 has made. Save into a folder that all machines share."));
    }
    part_.emplace(part_file(draft.path, ranks.rank()), tensors, SafetensorsWriter::Dtypes::kExtended);
  });
}

CheckpointWriter::~CheckpointWriter() {
  if (ranks_.rank() == 0) discard_draft(draft_.path);
}

void CheckpointWriter::attempt(absl::FunctionRef<void()> work) {
  if (!failure_.empty()) return;
  if (const std::exception_ptr failure = failure_of(work)) failure_ = message_of(failure);
}

void CheckpointWriter::append(const at::Tensor& tensor) {
  attempt([&] { part_->append(contents_of(tensor)); });
}

std::optional<Blame> CheckpointWriter::commit() {
  proto::Checkpoint::Part own;
  attempt([&] {
    const OutputFile& file = part_->finish();
    own.set_bytes(file.size());
    own.set_crc32c(file.checksum());
    verify_part(draft_.path, ranks_.rank(), own);
  });
  part_.reset();

  const auto first_failure = [&]() -> std::optional<Blame> {
    const std::vector<std::string> failures = all_gather(ranks_, failure_);
    const auto first = std::ranges::find_if_not(failures, &std::string::empty);
    if (first == failures.end()) return std::nullopt;
    return Blame(static_cast<int>(first - failures.begin()), *first);
  };
  if (std::optional<Blame> failure = first_failure()) return failure;

  proto::Checkpoint manifest = draft_.manifest;
  for (const std::string& part : all_gather(ranks_, own.SerializeAsString()))
    ABSL_CHECK(manifest.add_parts()->ParseFromString(part));
  if (ranks_.rank() == 0) attempt([&] { commit_checkpoint(draft_.path, manifest, draft_.keep, draft_.damaged); });
  return first_failure();
}

}  // namespace pipewright

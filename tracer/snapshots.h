#pragma once

#include <ATen/core/Tensor.h>
#include <absl/container/flat_hash_map.h>

#include <cstdint>

namespace pipewright {

// Snapshots holds copies of the known tensors that recorded operators read. The operators run later, and by then the
// program may have changed or freed the originals, also through raw pointers. Equal contents are kept once.
class Snapshots {
 public:
  struct Snapshot {
    at::Tensor tensor;
    uint64_t digest;  // The digest covers the tensor's type and contents.
  };

  Snapshot take(const at::Tensor& tensor);

 private:
  absl::flat_hash_map<uint64_t, at::Tensor> by_digest_;
};

// Works like clone, but an axis that is only repeated stays so.
at::Tensor copy_of(const at::Tensor& tensor);

}  // namespace pipewright

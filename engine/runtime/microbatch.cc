#include "engine/runtime/microbatch.h"

#include <absl/container/flat_hash_set.h>

#include <ranges>

#include "tensors/transfers.h"

namespace pipewright {

int64_t size_of(const Microbatch& microbatch) {
  int64_t bytes = 1;  // That is more than a replica that has no microbatch.
  for (const Node& node : microbatch.graph->nodes) {
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) bytes += microbatch.graph->type(output).bytes();
    }
  }
  return bytes;
}

void BatchResults::download() {
  std::vector<at::Tensor*> all{&squares};
  const auto add = [&](auto&& tensors) {
    for (at::Tensor& tensor : tensors) all.push_back(&tensor);
  };
  std::ranges::for_each(terms, add);
  for (auto& named : outputs) add(std::views::values(named));
  add(std::views::values(states));
  pipewright::download(all);
}

int64_t known_bytes(std::span<const Microbatch> microbatches) {
  absl::flat_hash_set<const c10::TensorImpl*> seen;
  size_t bytes = 0;
  for (const Microbatch& microbatch : microbatches) {
    for (const at::Tensor& known : microbatch.known) {
      if (known.has_storage() && seen.insert(known.unsafeGetTensorImpl()).second) bytes += known.storage().nbytes();
    }
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace pipewright

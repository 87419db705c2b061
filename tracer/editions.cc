#include "tracer/editions.h"

namespace pipewright {

void Editions::add(const at::Tensor& tensor) {
  if (storage_of(tensor) != nullptr && tensor.storage().nbytes() >= fewest_bytes_)
    memories_[storage_of(tensor)] = {WriteWatch(tensor), ++editions_};
}

void Editions::before(const OperatorInfo& op, const Tensors& arguments) {
  for (const at::Tensor& tensor : arguments) {
    const auto found = memories_.find(storage_of(tensor));
    if (found == memories_.end() || found->second.watch.is_unwritten()) continue;
    memories_.erase(found);
    has_lost_any_ = true;
  }
  for (const at::Tensor& tensor : arguments) {
    if (op.is_custom() && memories_.contains(storage_of(tensor))) memories_[storage_of(tensor)].watch = {};
  }
}

void Editions::after(const Tensors& arguments, const Tensors& results) {
  for (const at::Tensor& tensor : arguments) {
    if (memories_.contains(storage_of(tensor)) && !of(tensor)) add(tensor);
  }
  for (const at::Tensor& result : results) {
    if (std::ranges::count(arguments, storage_of(result), storage_of) == 0) add(result);
  }
}

std::optional<uint64_t> Editions::of(const at::Tensor& tensor) const {
  const auto found = memories_.find(storage_of(tensor));
  return found != memories_.end() && found->second.watch.is_unwritten() ? std::optional(found->second.edition)
                                                                        : std::nullopt;
}

bool Editions::any_was_addressed() const {
  return has_lost_any_ ||
         !std::ranges::all_of(memories_, [](const auto& entry) { return entry.second.watch.is_unwritten(); });
}

}  // namespace pipewright

// Editions number the contents of the known tensors that a step function makes, so that a mask which every layer takes
// is read once. A memory gets a new edition whenever an operator may have written to it, and has none once the program
// has asked for its address.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>

#include "ir/operator_info.h"
#include "tensors/model_tensors.h"
#include "tensors/write_watch.h"

namespace pipewright {

class Editions {
 public:
  // Smaller memories are not worth watching.
  explicit Editions(size_t fewest_bytes) : fewest_bytes_(fewest_bytes) {}

  // Starts to watch a memory to which nobody holds a pointer.
  void add(const at::Tensor& tensor);
  void remove(const at::Tensor& tensor) { memories_.erase(storage_of(tensor)); }
  // Call these around each operator on known tensors.
  void before(const OperatorInfo& op, const Tensors& arguments);
  void after(const Tensors& arguments, const Tensors& results);

  std::optional<uint64_t> of(const at::Tensor& tensor) const;
  // Returns whether the program has asked for the address of any memory. Those that are gone count as asked for.
  bool any_was_addressed() const;

 private:
  struct Memory {
    WriteWatch watch;
    uint64_t edition;
  };

  size_t fewest_bytes_;
  absl::flat_hash_map<const c10::StorageImpl*, Memory> memories_;
  uint64_t editions_ = 0;
  bool has_lost_any_ = false;
};

}  // namespace pipewright

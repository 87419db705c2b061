// A tape records the operators that made and changed some memories, so that any one memory can be made again alone.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <vector>

#include "ir/graph.h"

namespace pipewright {

class Tape {
 public:
  struct Operand {
    TensorType type;
    int memory = -1;
    at::Tensor snapshot;  // It is set for a tensor that is in none of the memories.
  };
  struct Step {
    const OperatorInfo* op;
    std::vector<c10::IValue> arguments;  // Their tensors and generators are left out.
    std::vector<Operand> operands;       // Each tensor argument has one, even an undefined tensor.
    // For each returned tensor, this has the new memory that the tensor is in, or -1.
    std::vector<int> results;
    std::vector<int> written;
    // This is true if nothing is left of what the written memory held before.
    bool overwrites = false;
    at::Tensor generator_state;  // It is set if the operator draws random numbers.
    caffe2::TypeMeta default_dtype;
  };
  using Memories = absl::flat_hash_map<int, c10::Storage>;

  int add_memory(size_t bytes);
  size_t bytes_of(int memory) const { return bytes_[memory]; }
  void add_step(Step step) { steps_.push_back(std::move(step)); }

  // Returns what the memory holds after the last step. It runs only the steps that lead to that.
  c10::Storage replay(int memory) const;
  // Returns the generator states and the snapshots of those steps, wherever they are on the tape.
  std::vector<at::Tensor> seeds(int memory) const;

 private:
  // The latest step comes first, and each is paired with the memories that no later step needs.
  using Steps = std::vector<std::pair<const Step*, std::vector<int>>>;
  Steps steps_to(int memory) const;
  void run(const Step& step, Memories& memories) const;

  std::vector<size_t> bytes_;
  std::vector<Step> steps_;
};

// Returns a tensor of that type in `storage`.
at::Tensor view_of(const c10::Storage& storage, const TensorType& type);
c10::Storage empty_storage(size_t bytes);

}  // namespace pipewright

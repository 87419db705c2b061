// The operators that made and changed some memories, from which any one of them can be made again alone.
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
    at::Tensor snapshot;  // of a tensor that is in none of the memories
  };
  struct Step {
    const OperatorInfo* op;
    std::vector<c10::IValue> arguments;  // without their tensors and generators
    std::vector<Operand> operands;       // one for each tensor among them, undefined ones too
    std::vector<int> results;            // by returned tensor: the memory that it is the first to be in, or -1
    std::vector<int> written;
    // Whether nothing is left of what the written memory held before.
    bool overwrites = false;
    at::Tensor generator_state;  // if it draws
    caffe2::TypeMeta default_dtype;
  };
  using Memories = absl::flat_hash_map<int, c10::Storage>;

  int add_memory(size_t bytes);
  size_t bytes_of(int memory) const { return bytes_[memory]; }
  void add_step(Step step) { steps_.push_back(std::move(step)); }

  // What the memory holds after the last step. It runs only the steps that lead to that.
  c10::Storage replay(int memory) const;
  // Returns the generator states and the snapshots of those steps, wherever they are on the tape.
  std::vector<at::Tensor> seeds(int memory) const;

 private:
  // The latest comes first, and each has the memories that no later one needs.
  using Steps = std::vector<std::pair<const Step*, std::vector<int>>>;
  Steps steps_to(int memory) const;
  void run(const Step& step, Memories& memories) const;

  std::vector<size_t> bytes_;
  std::vector<Step> steps_;
};

// A tensor of that type in `storage`.
at::Tensor view_of(const c10::Storage& storage, const TensorType& type);
c10::Storage empty_storage(size_t bytes);

}  // namespace pipewright

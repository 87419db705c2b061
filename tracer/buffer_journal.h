#pragma once

#include <map>
#include <set>

#include "tensors/model_tensors.h"
#include "tensors/tensor_type.h"

namespace pipewright {

// A BufferJournal tracks what one step does to a module's buffers while it is recorded.
//
// A buffer starts each step as a known tensor, the same on every rank of a pipeline. Writes of known values (a counter)
// happen at once, on every rank. The first write of an activation (running statistics) makes it *state* for the rest
// of the step: reads and writes are then recorded, and one stage carries it from each microbatch to the next.
class BufferJournal {
 public:
  explicit BufferJournal(const ModelTensors& model) : model_(model) {}
  BufferJournal(const BufferJournal&) = delete;
  BufferJournal& operator=(const BufferJournal&) = delete;
  // Undoes the writes unless they were kept.
  ~BufferJournal() { restore(originals_); }

  // Gives the buffers the contents that they had before `earlier` saw any write, until this journal ends.
  void rewind(const BufferJournal& earlier) {
    for (const auto& [buffer, before] : earlier.originals_) before_known_write(buffer);
    restore(earlier.originals_);
  }

  void before_known_write(int buffer) {
    if (originals_.contains(buffer)) return;
    const at::Tensor view = model_.buffers()[buffer].tensor.tensor_data();
    originals_[buffer] = {view, without_repeats(view).clone()};
  }
  void make_state(int buffer) { states_.insert(buffer); }
  const std::set<int>& states() const { return states_; }

  // Returns the buffers that the step writes to, in either way.
  std::set<int> changed() const {
    std::set<int> result = states_;
    for (const auto& [buffer, before] : originals_) result.insert(buffer);
    return result;
  }
  void keep() { originals_.clear(); }

 private:
  struct Original {
    at::Tensor view;  // A write may change the buffer's shape too.
    at::Tensor contents;
  };

  void restore(const std::map<int, Original>& originals) const {
    for (const auto& [buffer, before] : originals) {
      model_.buffers()[buffer].tensor.set_data(before.view);
      without_repeats(before.view).copy_(before.contents);
    }
  }

  const ModelTensors& model_;
  std::map<int, Original> originals_;
  std::set<int> states_;
};

}  // namespace pipewright

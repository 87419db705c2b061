#pragma once

#include <map>
#include <set>

#include "tracer/model_tensors.h"
#include "tracer/tensor_type.h"

namespace pipewright {

// What one step does to a module's buffers while it is recorded.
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
  ~BufferJournal() {
    for (const auto& [buffer, before] : originals_) contents(buffer).copy_(before);
  }

  void before_known_write(int buffer) {
    if (!originals_.contains(buffer)) originals_[buffer] = contents(buffer).clone();
  }
  void make_state(int buffer) { states_.insert(buffer); }
  const std::set<int>& states() const { return states_; }

  // The buffers that the step writes to, in either way.
  std::set<int> changed() const {
    std::set<int> result = states_;
    for (const auto& [buffer, before] : originals_) result.insert(buffer);
    return result;
  }
  void keep() { originals_.clear(); }

 private:
  at::Tensor contents(int buffer) const { return without_repeats(model_.buffers()[buffer].tensor.detach()); }

  const ModelTensors& model_;
  std::map<int, at::Tensor> originals_;
  std::set<int> states_;
};

}  // namespace pipewright

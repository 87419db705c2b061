// Bindings tracks which value of the graph each of the program's tensors stands for, right now.
//
// Tensors that alias each other share a Memory, whose `base` is the value that holds all its current contents. A write
// gives the memory a new base. A tensor last seen with an older one is stale, and is taken afresh at its next use, as
// base.as_strided(its sizes, strides and offset).
#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <optional>
#include <vector>

#include "tracer/autograd_marker.h"
#include "tracer/known_values.h"
#include "tracer/placeholder.h"
#include "tracer/recording.h"
#include "tracer/step_context.h"

namespace pipewright {

struct Binding {
  ValueId value = kNoValue;
  int memory = -1;            // A known tensor has no memory.
  bool detached = false;      // If this is set, no gradient flows from the tensor to its memory's base.
  bool reinterprets = false;  // If this is set, as_strided cannot express the view.
};

class Bindings {
 public:
  Bindings(Recording& recording, StepContext& step, KnownValues& known);

  // Returns whether the tensor's contents depend on a parameter.
  bool is_unknown(const at::Tensor& tensor) const;
  // Returns whether the tensor is a placeholder of another recording, or a parameter of another model that lives on
  // another rank.
  bool is_stray(const at::Tensor& tensor) const;

  // Resolves a tensor for reading. Each call on a parameter is another use of it.
  Binding resolve(const at::Tensor& tensor);
  Binding resolve(int handle);
  // Resolves a tensor for writing. A known tensor becomes unknown, with all its aliases. The value is the memory's
  // base.
  Binding resolve_base(const at::Tensor& tensor);
  // Adds the operators that take a view of a memory as it is now. If it is taken `through` another view, then as in
  // LibTorch only the elements that both share get a gradient.
  Binding view(Binding of, const TensorType& type, const TensorType* through = nullptr);

  // Returns a placeholder for a result. If the binding has no memory, the result is the base of a new one.
  at::Tensor add_placeholder(Binding binding, const OperatorInfo* op, const at::Tensor& alias = {});
  // Records that `tensor` was written to, so that its memory has a new base.
  void advance(const at::Tensor& tensor, int memory, ValueId base);
  // Makes `tensor` stand for something else, and take its shape.
  void rebind(const at::Tensor& tensor, Binding binding);
  // Makes the next use of any tensor in this memory an Error.
  void forbid(int memory, const char* reason) { memories_[memory].refusal = reason; }
  // Returns the name of the buffer that this memory is, or null if it is not a buffer.
  const std::string* buffer_name(int memory) const;

  // While a torch::autograd::Function's backward is recorded, nothing that it makes may leak into the forward graph.
  void enter_backward();
  void leave_backward();
  bool in_backward() const { return backward_start_.has_value(); }

  // Returns the values that the program can still reach.
  std::vector<ValueId> live_values();
  // Notes the hooks of the activations, and what is left in each buffer.
  void finish();
  // Notes the tensors without contents that the program may still have.
  void note_kept();

  // Returns the handle of the tensor that `edge` was taken from. That is a marked tensor, or a real view, whose grad_fn
  // LibTorch made itself.
  std::optional<int> handle_at(const torch::autograd::Edge& edge) const;
  const at::Tensor& tensor_at(int handle) const { return handles_[handle].tensor; }
  const AutogradMarker& marker() const { return marker_; }

 private:
  struct Memory {
    ValueId base;
    int first_handle;
    int buffer = -1;
    // For memory that was known, the root is the tensor that autograd would track.
    const c10::TensorImpl* root = nullptr;
    const char* refusal = nullptr;
  };
  struct Handle {
    at::Tensor tensor;  // The tensor is undefined once the program has let go of it.
    Binding binding;
    ValueId base_seen;
  };

  int add_memory(ValueId base);
  int add_handle(const at::Tensor& tensor, Binding binding, ValueId base_seen);
  std::optional<int> handle_of(const at::Tensor& tensor);
  ValueId add_known(const at::Tensor& tensor);
  Binding use_parameter(int parameter, const at::Tensor& tensor);
  void note_hooks();
  void add_state(int buffer);
  void adopt(const at::Tensor& tensor);
  ValueId add_view_node(const OperatorInfo& op, std::vector<c10::IValue> arguments, ValueId input, TensorType type);

  Recording& recording_;
  StepContext& step_;
  KnownValues& known_;
  std::shared_ptr<PlaceholderOwner> owner_;
  AutogradMarker marker_;

  std::vector<Memory> memories_;
  std::vector<Handle> handles_;
  // These handles may be live, and so may all those from `unswept_` on.
  std::vector<int> live_;
  int unswept_ = 0;
  // These maps find shallow copies and real tensors that became unknown, which are not placeholders of their own.
  absl::flat_hash_map<const c10::TensorImpl*, int> handle_by_tensor_;
  absl::flat_hash_map<const c10::StorageImpl*, int> memory_by_storage_;
  std::vector<int> uses_;  // The vector is indexed by parameter.

  struct Start {
    int handle;
    int memory;
  };
  std::optional<Start> backward_start_;
};

[[noreturn]] void refuse_outside_trainable(const at::Tensor& tensor);

}  // namespace pipewright

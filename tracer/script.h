// A script is what one call of a step function did with known tensors. Under static_mode, it takes the function's place
// for later microbatches of the same shapes: they get the first one's graph, and their own known values.
//
// A replay checks all that the program could have branched on: every number that it read, and every shape that depends
// on contents. Where one differs, or the script cannot be sure to have seen everything, the microbatch is recorded.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <variant>

#include "pipewright/batch.h"
#include "tracer/recording.h"
#include "tracer/step_context.h"

namespace pipewright {

class KnownValues;

class Script {
 public:
  // The node's inputs and outputs are slots, which number the tensors of the script.
  struct Call {
    Node node;
    std::vector<c10::IValue> returns;  // The tensors are left out.
    std::vector<TensorType> types;     // These are the types of the outputs.
  };

  // `recording` is about to be made of the microbatch, and must stay as it is then for as long as the script is used.
  Script(const detail::BoundMicrobatch& microbatch, const StepContext& step, const Recording& recording);

  Call begin_call(const OperatorInfo& op, std::optional<int> draw, std::optional<Autocast> autocast,
                  std::span<const c10::IValue> arguments);
  void end_call(Call call, std::span<const c10::IValue> results);
  void add_use(const at::Tensor& tensor, ValueId value);
  // Notes that a shape in the graph depends on the contents of this known value.
  void pin(ValueId value) { pinned_.push_back(value); }
  // Adds a tensor that no operator made, and that is the same in every call.
  void add_constant(const at::Tensor& tensor);

  // `reason` completes "the step function ...". The first one stays.
  void refuse(const char* reason) { refusal_ = refusal_ != nullptr ? refusal_ : reason; }
  // Call the first when the step function has returned, and the second once its microbatch is gone too. That returns
  // null if the script may be replayed.
  void end_step_function();
  const char* finish();

  // Fills `recording`, which has its random key and nothing else. On false, it is as it was, and so is all else.
  bool replay(const detail::BoundMicrobatch& microbatch, StepContext& step, Recording& recording) const;

 private:
  struct Use {
    int slot;
    ValueId value;
  };
  // This is a view of an earlier tensor's memory that no operator made, as `data` and the factories in torch:: give.
  struct Alias {
    int slot;
    int original;
    TensorType type;
  };
  // This is a tensor that is neither a member of the batch nor the result of a call.
  struct Given {
    int slot;
    at::Tensor alias;  // If this is defined, a replay gets the tensor itself.
    at::Tensor copy;   // Otherwise it gets these first contents.
  };
  class Replay;

  int slot_of(const at::Tensor& tensor);
  int add_slot(const at::Tensor& tensor);

  uint64_t key_;
  const Recording& first_;
  std::vector<std::variant<Call, Use, Alias>> lines_;
  std::vector<Given> given_;
  std::vector<ValueId> pinned_;
  const char* refusal_ = nullptr;
  // Until `finish`, the script holds on to every tensor, so that no address is used again.
  std::vector<at::Tensor> tensors_;
  absl::flat_hash_map<const c10::TensorImpl*, int> slots_;
  absl::flat_hash_map<const c10::StorageImpl*, int> first_slots_;
};

}  // namespace pipewright

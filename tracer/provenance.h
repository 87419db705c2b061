// The operators on known tensors are not in the graph, so the recorder follows the batch's rows through them as they
// run. Those that come after a reduction over rows, as in mask.sum().clamp(min=1), are kept as derivations, so that
// they can run again on the whole job's totals.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include <optional>
#include <span>

#include "tracer/recording.h"

namespace pipewright {

class ProvenanceTracker {
 public:
  // A Call is an operator on known tensors that has to be followed.
  struct Call {
    Node node;
    Tensors tensors;
    absl::InlinedVector<Provenance, 4> inputs;
    bool is_derivation = false;
  };
  // This gives the value of the graph that stands for a known tensor as it is now.
  using ValueOf = absl::FunctionRef<ValueId(const at::Tensor&)>;

  explicit ProvenanceTracker(Recording& recording) : recording_(recording) {}

  Provenance of(const at::Tensor& tensor) const;
  void set(const at::Tensor& tensor, const Provenance& provenance);

  // Call these around the operator. The first returns nothing if it is not random and no argument has a provenance.
  std::optional<Call> before(const OperatorInfo& op, std::span<const c10::IValue> arguments, ValueOf value_of) const;
  void after(Call call, const Tensors& results, ValueOf value_of);

 private:
  // The weak references keep the addresses from being used again, and let the contents go.
  struct OfTensor {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    Provenance provenance;
    int writes_seen;
  };
  // This is what any alias of the memory can be said to be.
  struct OfMemory {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    Provenance provenance;
    int writes = 0;
  };

  absl::InlinedVector<Provenance, 2> follow(const Call& call, const Tensors& results);
  bool takes_read_number(const Call& call) const;
  void note_write(const at::Tensor& tensor, const Provenance& provenance);

  Recording& recording_;
  absl::flat_hash_map<const c10::TensorImpl*, OfTensor> tensors_;
  absl::flat_hash_map<const c10::StorageImpl*, OfMemory> memories_;
  int totals_ = 0;
};

}  // namespace pipewright

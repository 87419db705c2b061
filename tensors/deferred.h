// A deferred tensor's contents are made or read only when a rank turns out to need them. Until then it has no contents
// (see contents.h), and its storage knows where to get them.
#pragma once

#include <memory>
#include <vector>

#include "tensors/tensor_type.h"

namespace pipewright {

// A Source is where the contents of one storage come from.
class Source {
 public:
  virtual ~Source() = default;

  // Returns the contents as a new tensor of that type.
  virtual at::Tensor read(const TensorType& type) const = 0;
  // Returns the small tensors that the contents depend on and that may differ between ranks. Sources may share some.
  virtual std::vector<at::Tensor> seeds() const { return {}; }
};

// Returns a storage to pass to `without_contents`.
c10::Storage deferred_storage(std::shared_ptr<const Source> source);

// Returns null unless the tensor is deferred.
const Source* source_of(const at::Tensor& tensor);
// Returns the contents without autograd history. For a deferred tensor they are made afresh, and not kept.
at::Tensor contents_of(const at::Tensor& tensor);
// Gives a deferred tensor its contents, and leaves any other as it is.
void fill_deferred(const at::Tensor& tensor);

}  // namespace pipewright

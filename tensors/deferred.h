// Tensors whose contents are made or read only when a rank turns out to need them. Until then they have no contents
// (see placeholder.h), and their storage knows where to get them.
#pragma once

#include <memory>
#include <vector>

#include "tensors/tensor_type.h"

namespace pipewright {

// Where the contents of one storage come from.
class Source {
 public:
  virtual ~Source() = default;

  // A new tensor of that type.
  virtual at::Tensor read(const TensorType& type) const = 0;
  // Small tensors that the contents depend on, and that may differ between ranks. Sources may share some.
  virtual std::vector<at::Tensor> seeds() const { return {}; }
};

// For `without_contents`.
c10::Storage deferred_storage(std::shared_ptr<const Source> source);

// Null unless it is deferred.
const Source* source_of(const at::Tensor& tensor);
// Without history. For a deferred tensor they are made afresh, and not kept.
at::Tensor contents_of(const at::Tensor& tensor);
// Gives a deferred tensor its contents, and leaves any other as it is.
void fill_deferred(const at::Tensor& tensor);

}  // namespace pipewright

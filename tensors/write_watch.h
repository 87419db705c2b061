// A WriteWatch tells whether a tensor's memory may have been written to, by any means.
//
// A version counter misses writes through `data`, through pointers, and by fused optimizers. So the watch makes the
// memory copy-on-write, with no second owner. LibTorch then undoes that, at no cost, the first time that anybody asks
// for a pointer to write through. It refuses to do so inside at::parallel_for, so end a watch before handing the tensor
// to a kernel of unknown habits.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace pipewright {

class WriteWatch {
 public:
  WriteWatch() = default;
  explicit WriteWatch(const at::Tensor& tensor);

  // Returns false for memory that cannot be watched, such as a mapped file's or NumPy's.
  bool is_unwritten() const;
  // Returns whether the memory is unwritten, and `tensor` is in it.
  bool vouches_for(const at::Tensor& tensor) const;

 private:
  // A period lasts until the next write. All watches that begin in it share it.
  struct Period;
  std::shared_ptr<Period> period_;
};

}  // namespace pipewright

// An Evictable takes the contents out of a tensor's memory while others still refer to it, and puts them back later.
// It does not keep that memory alive.
#pragma once

#include "tensors/tensor_type.h"

namespace pipewright {

// Returns an alias of the tensor that has a storage of its own, which nothing else refers to yet.
at::Tensor with_own_storage(const at::Tensor& tensor);

class Evictable {
 public:
  // All that anything reads of the memory must be within this tensor.
  explicit Evictable(const at::Tensor& tensor);

  bool is_alive() const { return !storage_.expired(); }
  // Returns whether something still refers to the memory, and its contents are out.
  bool is_missed() const { return is_evicted_ && is_alive(); }
  // Returns the tensor, without history. It is undefined if the memory is no longer alive.
  at::Tensor tensor() const;

  void evict();
  // `contents` has the tensor's sizes. If it has its layout too, the two share their memory from now on.
  void refill(const at::Tensor& contents);

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  c10::DispatchKeySet keys_;
  TensorType type_;
  bool is_evicted_ = false;
};

}  // namespace pipewright

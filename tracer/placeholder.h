// Tensors that have a shape and no contents. Each carries the tracer's dispatch key, so that no kernel ever sees one,
// and a storage that throws when asked for its address.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "tracer/model_tensors.h"
#include "tracer/operator_info.h"
#include "tracer/tensor_type.h"

namespace pipewright {

// No part of LibTorch uses it, and it lies above autograd and autocast: linear, lstm and attention arrive whole.
inline constexpr c10::DispatchKey kTracerKey = c10::DispatchKey::DeferredInit;

inline bool lacks_contents(const at::Tensor& tensor) { return tensor.key_set().has(kTracerKey); }

// What the placeholders of one recording share. They may outlive it.
struct PlaceholderOwner {
  std::shared_ptr<const ModelTensors> model;
};

// Stands for an activation while a step function is recorded.
class Placeholder final : public c10::TensorImpl {
 public:
  struct Origin {
    std::shared_ptr<const PlaceholderOwner> owner;
    int handle;  // in the owner's table
    const OperatorInfo* op;
    int anchor;
  };

  static at::Tensor make(const TensorType& type, Origin origin);
  // Null for any other tensor.
  static const Placeholder* in(const at::Tensor& tensor);

  Placeholder(const TensorType& type, Origin origin);

  const Origin& origin() const { return origin_; }
  // Whether this is a copy that no operator made, and so a detach: Tensor::data(), a tensor saved for backward.
  bool is_shallow_copy() const { return is_shallow_copy_; }
  // Whether it is one, or one was made of it.
  bool was_copied() const { return was_copied_; }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_metadata_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_metadata_change) const override;

 private:
  Origin origin_;
  bool is_shallow_copy_ = false;
  mutable bool was_copied_ = false;
};

// Asking for its address throws `message`. It owns `context`, whose address is null.
c10::Storage forbidden_storage(const std::string& message, c10::DataPtr context = {nullptr, at::kCPU});
// `storage` is a forbidden one.
at::Tensor without_contents(const TensorType& type, c10::Storage storage);

// Frees a parameter's memory and keeps its identity. Any use outside a recording then throws `message`.
void release_contents(const at::Tensor& parameter, const std::string& message);
// Gives it memory again.
void restore_contents(const at::Tensor& parameter, const at::Tensor& contents);

// Like set_data, between any devices. The gradient stays.
void replace_contents(const at::Tensor& tensor, const at::Tensor& contents);

// Makes every later access to the memory of `tensor` and its aliases throw `message`.
void forbid_access(const at::Tensor& tensor, const std::string& message);

// Throws the Error for a tensor without contents that no recording knows. `use` is "aten::add was given".
[[noreturn]] void refuse_stray(const at::Tensor& tensor, const std::string& use);

}  // namespace pipewright

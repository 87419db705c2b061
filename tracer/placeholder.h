// A placeholder is what a step function gets in place of an activation.
#pragma once

#include <memory>
#include <string>

#include "ir/operator_info.h"
#include "tensors/contents.h"
#include "tensors/model_tensors.h"

namespace pipewright {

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

// Throws the Error for a tensor without contents that no recording knows. `use` is "aten::add was given".
[[noreturn]] void refuse_stray(const at::Tensor& tensor, const std::string& use);

}  // namespace pipewright

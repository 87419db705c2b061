// A placeholder is what a step function gets in place of an activation.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/operator_info.h"
#include "tensors/contents.h"
#include "tensors/model_tensors.h"

namespace pipewright {

// The placeholders of one recording share an owner. They may outlive the recording.
struct PlaceholderOwner {
  std::shared_ptr<const ModelTensors> model;
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> copies{};  // See is_shallow_copy.
};

// A Placeholder stands for an activation while a step function is recorded.
class Placeholder final : public c10::TensorImpl {
 public:
  struct Origin {
    std::shared_ptr<PlaceholderOwner> owner;
    int handle;  // The handle indexes the recording's table in Bindings.
    const OperatorInfo* op;
    int anchor;
  };

  static at::Tensor make(const TensorType& type, Origin origin);
  // Returns null if the tensor is not a placeholder, or is one no longer.
  static const Placeholder* in(const at::Tensor& tensor);
  // Makes a placeholder, or a tensor that one was written into, an ordinary tensor without history.
  static void fill(const at::Tensor& placeholder, const at::Tensor& contents);

  Placeholder(const TensorType& type, Origin origin);

  const Origin& origin() const { return origin_; }
  // Returns whether this is a copy that no operator made, and so a detach. Tensor::data() and saving a tensor for
  // backward make such copies.
  bool is_shallow_copy() const { return is_shallow_copy_; }
  // Returns whether this is a shallow copy, or one was made of it.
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

// Throws the Error for a tensor without contents that no recording knows. `use` is like "aten::add was given".
[[noreturn]] void refuse_stray(const at::Tensor& tensor, const std::string& use);

}  // namespace pipewright

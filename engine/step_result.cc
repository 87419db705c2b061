#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <ranges>

#include "pipewright/error.h"
#include "pipewright/step.h"

namespace pipewright {

const std::vector<at::Tensor>& StepResult::each(const std::string& name) const {
  static const std::vector<at::Tensor> none;
  if (!has_rows_) return none;
  const auto found = tensors_.find(name);
  if (found != tensors_.end()) return found->second;
  std::vector<std::string_view> names;
  for (const auto& [other, tensors] : tensors_) names.push_back(other);
  throw Error(absl::StrCat(
      "the step function returned no output '", name, "'. ",
      names.empty() ? "Put it in StepOutput::tensors." : "It returned: " + absl::StrJoin(names, ", ") + "."));
}

at::Tensor StepResult::concat(const std::string& name, int64_t axis) const {
  const std::vector<at::Tensor>& parts = each(name);
  try {
    return parts.empty() ? at::Tensor() : at::cat(parts, axis);
  } catch (const c10::Error& error) {
    throw Error(absl::StrCat("cannot join the microbatches of output '", name, "' along axis ", axis, ": ",
                             error.what_without_backtrace(), " Read them one by one with each()."));
  }
}

}  // namespace pipewright

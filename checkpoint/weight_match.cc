#include "checkpoint/weight_match.h"

#include <ATen/ATen.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include <map>
#include <ranges>
#include <set>

#include "pipewright/error.h"
#include "proto/settings.h"

namespace pipewright {
namespace {

using Named = FileTensors::value_type;

// Returns "h.0." for "h.0.weight".
std::string_view module_prefix(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }

// Returns whether such elements could be the codes of quantised weights, which are narrow floats or packed integers.
bool could_be_codes(const StoredTensor& stored) {
  return stored.dtype != "BOOL" && (element_bits(stored.dtype) <= 8 || stored.dtype == "I32" || stored.dtype == "U32");
}

class Matcher {
 public:
  Matcher(const ModelTensors& model, const FileTensors& tensors, const LoadOptions& options, std::string_view where)
      : where_(where) {
    std::set<std::string_view> own;
    for (const auto* entries : {&model.parameters(), &model.buffers()}) {
      for (const ModelTensors::Entry& entry : *entries) own.insert(entry.names.begin(), entry.names.end());
    }
    for (const Named& named : tensors) {
      const std::string name = options.rename ? options.rename(named.first) : named.first;
      if (own.contains(name)) {
        taken_.emplace(name, &named);
        continue;
      }
      left_over_.push_back({name, &named});
      if (!name.empty()) unexpected_.push_back(named.first);
    }
  }

  const std::vector<std::string>& unexpected() const { return unexpected_; }

  std::optional<FileTensor> find(const ModelTensors::Entry& entry, const TensorType& whole) const {
    const Named* first = nullptr;
    for (const std::string& name : entry.names) {
      for (auto [next, end] = taken_.equal_range(name); next != end; ++next) {
        check_not_scaled(*next->second, entry.tensor);
        check_fits(next->second->second, name, whole);
        if (first != nullptr) check_equal(*first, *next->second);
        if (first == nullptr) first = next->second;
      }
    }
    if (first == nullptr) check_not_packed(entry);
    return first != nullptr ? std::optional(first->second) : std::nullopt;
  }

 private:
  struct LeftOver {
    std::string renamed;
    const Named* named;
  };

  [[noreturn]] void refuse_quantised(const Named& codes, std::string_view evidence) const {
    throw Error(absl::StrCat(where_, " holds quantised weights: ", proto::quote(codes.first), " is ",
                             proto::quote(codes.second.stored().dtype), evidence,
                             ". Use the model's unquantised weights, or dequantise these and save them as BF16."));
  }

  // Codes mean nothing without their scales, which are the tensors beside them that the module has no place for.
  void check_not_scaled(const Named& named, const at::Tensor& tensor) const {
    if (!tensor.is_floating_point() || tensor.element_size() == 1 || !could_be_codes(named.second.stored())) return;
    for (const auto& [renamed, other] : left_over_) {
      if (other->first.starts_with(named.first) || module_prefix(other->first) == module_prefix(named.first) ||
          absl::StrContainsIgnoreCase(other->first, "scale")) {
        refuse_quantised(named, absl::StrCat(", and comes with ", proto::quote(other->first)));
      }
    }
  }

  // GPTQ, AWQ and MXFP4 store a matrix under another name in the same module.
  void check_not_packed(const ModelTensors::Entry& missing) const {
    if (!missing.tensor.is_floating_point() || missing.tensor.dim() < 2) return;
    for (const auto& [renamed, other] : left_over_) {
      if (!renamed.empty() && module_prefix(renamed) == module_prefix(missing.name()) &&
          could_be_codes(other->second.stored())) {
        refuse_quantised(*other, absl::StrCat(", and stands in place of ", proto::quote(missing.name())));
      }
    }
  }

  static void check_fits(const FileTensor& stored, const std::string& name, const TensorType& ours) {
    const TensorType theirs = stored.type();
    const auto kind = [](at::ScalarType type) { return std::pair(at::isFloatingType(type), at::isComplexType(type)); };
    if (theirs.sizes == ours.sizes && kind(theirs.dtype) == kind(ours.dtype)) return;
    const char* remedy = kind(theirs.dtype) != kind(ours.dtype)
                             ? "One cannot be converted to the other. If the file is quantised, use one that is not."
                         : std::ranges::equal(theirs.sizes, std::views::reverse(ours.sizes))
                             ? "The module keeps it transposed; give it the file's layout."
                             : "Build the module with the sizes of the one that was saved.";
    throw Error(absl::StrCat(stored.path().string(), " has '", name, "' as ", theirs.to_string(),
                             ", but the module's is ", ours.to_string(), ". ", remedy));
  }

  void check_equal(const Named& first, const Named& second) const {
    const TensorType type = second.second.type();
    if (at::equal(first.second.read(type), second.second.read(type))) return;
    throw Error(absl::StrCat(where_, " has different weights for ", proto::quote(first.first), " and ",
                             proto::quote(second.first),
                             ", which the module ties, or which rename gives one name. Use a module that keeps them "
                             "apart."));
  }

  std::string_view where_;
  std::multimap<std::string, const Named*> taken_;  // The key is the module's name for the tensor.
  std::vector<LeftOver> left_over_;
  std::vector<std::string> unexpected_;
};

// The remedy must not be one that leaves a part of the module random without the user's knowing.
[[noreturn]] void refuse_names(const LoadReport& report, std::string_view where) {
  const auto& [missing, unexpected] = report;
  throw Error(absl::StrCat(
      where, " does not fit the module.",
      missing.empty() ? "" : absl::StrCat(" It lacks ", proto::quote_some(missing), "."),
      unexpected.empty() ? "" : absl::StrCat(" The module has no ", proto::quote_some(unexpected), "."),
      missing.empty() ? " If the model's results do not depend on those, leave them out with load_weights' `rename`."
      : unexpected.empty() ? " Check that it is the whole model, and not one shard. If those are new layers, which are "
                             "to keep the values that they have now, use load_weights without `strict`."
                           : " Build the module that was saved, or map the names with load_weights' `rename`."));
}

}  // namespace

WeightMatch match_weights(const ModelTensors& model, const FileTensors& tensors, const LoadOptions& options,
                          std::string_view where, const std::set<std::string>& excused) {
  const Matcher matcher(model, tensors, options, where);
  WeightMatch match{.report = {.unexpected = matcher.unexpected()}};
  const auto take = [&](const ModelTensors::Entry& entry, const TensorType& whole) {
    std::optional<FileTensor> found = matcher.find(entry, whole);
    const bool is_excused = std::ranges::any_of(entry.names, [&](const auto& name) { return excused.contains(name); });
    if (!found && !is_excused && !model.is_transient(entry)) match.report.missing.push_back(entry.name());
    return found;
  };
  for (int index = 0; const ModelTensors::Entry& parameter : model.parameters())
    match.parameters.push_back(take(parameter, model.whole_type(index++)));
  for (const ModelTensors::Entry& buffer : model.buffers())
    match.buffers.push_back(take(buffer, TensorType::of(buffer.tensor)));
  if (options.strict && !(match.report.missing.empty() && match.report.unexpected.empty()))
    refuse_names(match.report, where);
  return match;
}

}  // namespace pipewright

#include "ir/operator_info.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <mutex>

#include "ir/operators.h"
#include "tensors/digest.h"

namespace pipewright {
namespace {

using Role = OperatorInfo::Role;
using Reads = OperatorInfo::Reads;

// Returns whether `name` is one of the words in `names`.
bool among(std::string_view name, std::string_view names) {
  return std::ranges::any_of(std::vector<std::string_view>(absl::StrSplit(names, ' ')),
                             [&](std::string_view word) { return word == name; });
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType || std::ranges::any_of(type->containedTypes(), holds_tensors);
}

Role role_of(const OperatorInfo& op) {
  if (among(op.builtin,
            "size stride dim numel storage_offset sym_size sym_stride sym_numel sym_storage_offset is_contiguous "
            "sym_is_contiguous is_complex is_conj is_neg is_floating_point is_signed is_inference is_leaf is_pinned "
            "is_same_size is_distributed get_device result_type output_nr retains_grad retain_grad requires_grad_ "
            "_version _is_zerotensor dense_dim sparse_dim cudnn_is_acceptable _fused_sdp_choice")) {
    return Role::kMetadata;
  }
  // Tensor::set_data is no operator, but it asks _has_compatible_shallow_copy_type first.
  if (among(op.builtin, "set_ set_data resize_ resize_as_ _has_compatible_shallow_copy_type")) return Role::kRefused;
  if (op.builtin == "equal") return Role::kEqual;
  if (op.builtin == "as_strided") return Role::kAsStrided;
  return op.handle.hasTag(at::Tag::inplace_view) ? Role::kViewInPlace : Role::kOrdinary;
}

Reads reads_of(const OperatorInfo& op) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const std::string& overload = schema.overload_name();
  if (op.builtin == "index") return Reads::kMasks;
  if (among(op.builtin, "masked_select _pack_padded_sequence _pad_packed_sequence") ||
      (op.builtin == "repeat_interleave" && overload == "self_Tensor") ||
      (op.builtin == "narrow" && overload == "Tensor") ||
      (op.builtin == "tensor_split" && overload == "tensor_indices_or_sections")) {
    return Reads::kIntegers;
  }
  const bool reads_all =
      op.handle.hasTag(at::Tag::dynamic_output_shape) || op.builtin == "nonzero_numpy" ||
      (op.builtin == "where" && overload.empty()) ||
      !std::ranges::all_of(schema.returns(), [](const c10::Argument& result) { return holds_tensors(result.type()); });
  return reads_all ? Reads::kAll : Reads::kNothing;
}

void find_writes(OperatorInfo& op) {
  const c10::FunctionSchema& schema = op.handle.schema();
  // These update their running statistics, although their schemas do not say so.
  const bool normalizes = among(op.builtin,
                                "batch_norm instance_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm "
                                "batch_norm_update_stats");
  for (int i = 0; const c10::Argument& argument : schema.arguments()) {
    const bool declared = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
    if (declared || (normalizes && among(argument.name(), "running_mean running_var"))) op.writes.push_back(i);
    if (normalizes && among(argument.name(), "training use_input_stats")) op.writes_if = i;
    ++i;
  }
}

OperatorInfo describe(const c10::OperatorHandle& handle) {
  const c10::FunctionSchema& schema = handle.schema();
  OperatorInfo op{.handle = handle, .name = schema.name()};
  constexpr std::string_view kBuiltin = "aten::";
  if (op.name.starts_with(kBuiltin)) op.builtin = op.name.substr(kBuiltin.size());
  op.digest = Digest().add(op.name).add(schema.overload_name()).value();
  op.definition = &find_definition(op);
  op.role = role_of(op);
  op.reads = reads_of(op);
  op.precision_on_cpu = precision_on_cpu(handle);
  op.precision_on_gpu = precision_on_gpu(handle);
  // Nothing is known of a custom operator, so the worst is assumed.
  op.random = op.is_custom() || handle.hasTag(at::Tag::nondeterministic_seeded);
  op.needs_strides = op.is_custom() || among(op.builtin,
                                             "view view_as _unsafe_view _reshape_alias view_as_complex "
                                             "as_strided as_strided_copy as_strided_scatter");
  op.leaves_memory_unset =
      among(op.builtin, "empty empty_like empty_strided empty_permuted new_empty new_empty_strided");
  if (among(op.builtin,
            "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
            "new_empty new_empty_strided new_zeros new_ones new_full")) {
    op.shape_only_argument = 0;
  } else if (among(op.builtin, "type_as view_as reshape_as expand_as") ||
             (op.builtin == "to" && schema.overload_name() == "other")) {
    op.shape_only_argument = 1;
  }
  if (among(op.builtin, "_pack_padded_sequence _pad_packed_sequence")) op.known_result = 1;
  for (int i = 0; const c10::Argument& argument : schema.arguments()) {
    const bool is_count = among(argument.name(), "batch_sizes tensor_indices_or_sections start") ||
                          (op.known_result && argument.name() == "lengths");
    if (!op.is_custom() && is_count && holds_tensors(argument.type())) op.host_arguments.push_back(i);
    ++i;
  }
  if (among(op.builtin, "add add_ sub sub_ mul mul_ div div_") && schema.overload_name() == "Tensor")
    op.scalar_overload = "Scalar";
  find_writes(op);
  return op;
}

}  // namespace

const OperatorInfo& OperatorInfo::of(const c10::OperatorHandle& handle) {
  static std::mutex mutex;
  static auto& known = *new absl::node_hash_map<c10::OperatorHandle, OperatorInfo, std::hash<c10::OperatorHandle>>;
  const std::scoped_lock lock(mutex);
  auto found = known.find(handle);
  if (found == known.end()) found = known.emplace(handle, describe(handle)).first;
  return found->second;
}

const OperatorInfo& OperatorInfo::named(const char* name, const char* overload) {
  return of(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
}

Reads OperatorInfo::contents_read(std::span<const c10::IValue> arguments) const {
  const bool classes_given = reads == Reads::kAll && builtin == "one_hot" && arguments[1].toInt() > 0;
  return classes_given ? Reads::kNothing : reads;
}

std::span<const int> OperatorInfo::written(std::span<const c10::IValue> arguments) const {
  if (writes_if && !arguments[*writes_if].toBool()) return {};
  return writes;
}

}  // namespace pipewright

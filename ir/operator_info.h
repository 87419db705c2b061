// OperatorInfo holds what the tracer needs to know about an operator. It comes from its schema, its tags, and a few
// tables for what those omit.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ir/precision.h"

namespace pipewright {

struct OperatorDefinition;

struct OperatorInfo {
  enum class Role : uint8_t {
    kOrdinary,
    kMetadata,     // The operator answers from shapes and dtypes alone, as size and result_type do.
    kEqual,        // The operator is torch::equal.
    kViewInPlace,  // It changes how a tensor sees its memory, as squeeze_ and detach_ do.
    kAsStrided,    // It addresses its input's storage, not its input.
    kRefused,      // It replaces a tensor's memory, as set_, resize_ and set_data do.
  };
  // Reads says which contents the results' shapes depend on.
  enum class Reads : uint8_t {
    kNothing,
    kMasks,  // They depend on the boolean arguments after the first, as in index.
    // They depend on integer and boolean arguments after the first, as in masked_select and repeat_interleave.
    kIntegers,
    kAll,  // They depend on all arguments, as in nonzero, unique, and operators that return a number, like item.
  };

  // The result lives as long as the process.
  static const OperatorInfo& of(const c10::OperatorHandle& handle);
  static const OperatorInfo& named(const char* name, const char* overload = "");

  // These return the contents that one call's shapes depend on, and the arguments that it writes to.
  Reads contents_read(std::span<const c10::IValue> arguments) const;
  std::span<const int> written(std::span<const c10::IValue> arguments) const;

  // These return the operator's part of a stack, before a call and after it.
  std::span<c10::IValue> arguments_in(torch::jit::Stack& stack) const {
    return std::span(stack).last(handle.schema().arguments().size());
  }
  std::span<c10::IValue> results_in(torch::jit::Stack& stack) const {
    return std::span(stack).last(handle.schema().returns().size());
  }

  Precision precision(Autocast autocast) const { return autocast.on_gpu ? precision_on_gpu : precision_on_cpu; }
  // Returns the name of what the program called.
  std::string public_name() const { return builtin.starts_with("_has") ? "set_data" : name; }
  bool is_custom() const { return builtin.empty(); }
  // Returns whether the operator is a loss whose terms are the labels that are not ignored.
  bool counts_labels() const {
    return builtin == "cross_entropy_loss" || (builtin.starts_with("nll_loss") && !builtin.ends_with("ward"));
  }

  c10::OperatorHandle handle;
  std::string name;  // "aten::linear"
  // The builtin name is "linear", for example. It is empty if the operator is not one of LibTorch's own.
  std::string builtin;
  uint64_t digest = 0;
  const OperatorDefinition* definition = nullptr;  // This is never null; see operators.h.
  Role role = Role::kOrdinary;
  Reads reads = Reads::kNothing;
  Precision precision_on_cpu = Precision::kAsGiven;
  Precision precision_on_gpu = Precision::kAsGiven;
  bool random = false;
  bool leaves_memory_unset = false;  // This is set for `empty` and its variants.
  // This is set if the operator may fail or give another answer when its inputs' strides differ from the recorded ones.
  bool needs_strides = false;
  // Only the shape and dtype of this argument matter, as for x in zeros_like(x) and y.view_as(x).
  std::optional<int> shape_only_argument;
  // This result depends on known arguments only, as the batch sizes of a packed sequence do.
  std::optional<int> known_result;

  // For arithmetic on two tensors, this names the overload that takes a number as the second.
  const char* scalar_overload = nullptr;
  // These tensor arguments must be on the CPU, wherever the operator runs.
  std::vector<int> host_arguments;

  std::vector<int> writes;
  // The operator writes nothing unless this argument is true, as with `training` of batch_norm.
  std::optional<int> writes_if;
};

}  // namespace pipewright

// What the tracer needs to know about an operator, from its schema, its tags, and a few tables for what those omit.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pipewright {

struct OperatorDefinition;

struct OperatorInfo {
  enum class Role : uint8_t {
    kOrdinary,
    kMetadata,     // answers from shapes and dtypes alone: size, result_type
    kEqual,        // torch::equal
    kViewInPlace,  // changes how a tensor sees its memory: squeeze_, detach_
    kAsStrided,    // addresses its input's storage, not its input
    kRefused,      // replaces a tensor's memory: set_, resize_, set_data
  };
  // Which contents the results' shapes depend on.
  enum class Reads : uint8_t {
    kNothing,
    kMasks,     // its boolean arguments after the first: index
    kIntegers,  // its integer and boolean arguments after the first: masked_select, repeat_interleave
    kAll,       // nonzero, unique, and all that return a number: item
  };

  // The result lives as long as the process.
  static const OperatorInfo& of(const c10::OperatorHandle& handle);
  static const OperatorInfo& named(const char* name, const char* overload = "");

  // For one call: the contents that its shapes depend on, and the arguments that it writes to.
  Reads contents_read(std::span<const c10::IValue> arguments) const;
  std::span<const int> written(std::span<const c10::IValue> arguments) const;

  bool is_custom() const { return builtin.empty(); }

  c10::OperatorHandle handle;
  std::string name;  // "aten::linear"
  // "linear", or empty if the operator is not one of LibTorch's own.
  std::string builtin;
  uint64_t digest = 0;
  const OperatorDefinition* definition = nullptr;  // This is never null; see operators.h.
  Role role = Role::kOrdinary;
  Reads reads = Reads::kNothing;
  bool random = false;
  bool leaves_memory_unset = false;  // empty and its kin
  // Whether it may fail or give another answer when its inputs have other strides than they were recorded with.
  bool needs_strides = false;
  // An argument of which only shape and dtype matter: x in zeros_like(x) and y.view_as(x).
  std::optional<int> shape_only_argument;
  // A result that depends on known arguments only: the batch sizes of a packed sequence.
  std::optional<int> known_result;

  // For arithmetic on two tensors: the same with a number as the second.
  const char* scalar_overload = nullptr;
  // Tensors that must be on the CPU, wherever it runs.
  std::vector<int> host_arguments;

  std::vector<int> writes;
  // The flag without which it writes nothing: `training` of batch_norm.
  std::optional<int> writes_if;
};

}  // namespace pipewright

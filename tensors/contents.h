// These functions handle tensors that have a shape and no contents. Each carries the tracer's dispatch key, so that no
// kernel ever sees one, and a storage that throws when asked for its address.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "tensors/tensor_type.h"

namespace pipewright {

// LibTorch does not use this key. It lies above autograd and autocast, so linear, lstm and attention arrive whole.
inline constexpr c10::DispatchKey kTracerKey = c10::DispatchKey::DeferredInit;

inline constexpr c10::DispatchKeySet kKeysWithoutContents({c10::DispatchKey::CPU, kTracerKey});

// A labelled tensor has the key too, and may have contents; see device_label.h.
inline bool lacks_contents(const at::Tensor& tensor) {
  return tensor.key_set().has(kTracerKey) && tensor.storage().allocator() == nullptr;
}

// Returns a storage that throws `message` when asked for its address. It owns `context`, whose address is null.
c10::Storage forbidden_storage(const std::string& message, c10::DataPtr context = {nullptr, at::kCPU});
// `storage` must come from forbidden_storage.
at::Tensor without_contents(const TensorType& type, c10::Storage storage);

// Frees a parameter's memory and keeps its identity. Any use outside a recording then throws `message`.
void release_contents(const at::Tensor& parameter, const std::string& message);
// Gives a parameter memory again.
void restore_contents(const at::Tensor& parameter, const at::Tensor& contents);

// Works like set_data, but between any devices. The gradient stays.
void replace_contents(const at::Tensor& tensor, const at::Tensor& contents);

// Makes every later access to the memory of `tensor` and its aliases throw `message`.
void forbid_access(const at::Tensor& tensor, const std::string& message);

}  // namespace pipewright

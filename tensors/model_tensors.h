// ModelTensors lists each parameter and buffer of a module once, however many names it has.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <torch/nn/module.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tensors/tensor_type.h"

namespace pipewright {

// A module may derive from this, to name buffers that it computes itself and that are no part of its weights.
struct HasTransientBuffers {
  virtual ~HasTransientBuffers() = default;
  std::set<std::string> transient_buffers;
};

class ModelTensors {
 public:
  struct Entry {
    at::Tensor tensor;
    std::vector<std::string> names;

    const std::string& name() const { return names.front(); }
  };

  // While this lives, each parameter looks the same on every rank, whether and wherever the rank holds it: it is a CPU
  // tensor without contents.
  class FakeMode {
   public:
    explicit FakeMode(ModelTensors& model);
    FakeMode(const FakeMode&) = delete;
    FakeMode& operator=(const FakeMode&) = delete;
    ~FakeMode();

   private:
    ModelTensors& model_;
  };

  // Gives each parameter a storage of its own, so that it can be freed alone. Throws if two of them overlap.
  explicit ModelTensors(const torch::nn::Module& module);

  // Orders the tensors, and the names of each, by their places. Call it before anything holds an index.
  void sort(absl::FunctionRef<int(const std::string& name)> place_of);

  const std::vector<Entry>& parameters() const { return parameters_; }
  const std::vector<Entry>& buffers() const { return buffers_; }
  bool is_transient(const Entry& entry) const { return transient_.contains(entry.name()); }
  // Returns, for each parameter, whether it requires a gradient now.
  std::vector<bool> trainable() const;

  // Returns the parameters whose shape the program has changed since `accept_sizes`.
  std::vector<int> resized() const;
  void check_not_resized() const;
  void accept_sizes();

  // Returns a parameter as it is outside fake mode.
  const at::Tensor& real_parameter(int parameter) const { return real_parameters_[parameter]; }

  // These return the parameter or buffer that shares its storage with `tensor`, as of the latest FakeMode.
  std::optional<int> parameter_in(const at::Tensor& tensor) const { return find(parameter_storages_, tensor); }
  std::optional<int> buffer_in(const at::Tensor& tensor) const { return find(buffer_storages_, tensor); }

  // Returns the path of the module that a parameter is registered in. It is empty for the root, and for -1.
  std::string module_of(int parameter) const;
  // Returns a phrase for messages, such as "in or after module 'h.0.attn'".
  std::string describe_place(int parameter) const;

 private:
  using Storages = absl::flat_hash_map<const c10::StorageImpl*, int>;
  static std::optional<int> find(const Storages& storages, const at::Tensor& tensor);
  void separate_parameters();
  void index_parameters();
  void index_storages();

  std::vector<Entry> parameters_;
  std::vector<Entry> buffers_;
  std::set<std::string> transient_;
  std::vector<TensorType> accepted_;
  std::vector<c10::Storage> fake_storages_;
  std::vector<at::Tensor> real_parameters_;
  Storages parameter_storages_;
  Storages buffer_storages_;
};

// Returns null for a tensor that has no storage, such as a sparse one.
inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// Returns whether `tensor` covers all of its storage, with each element once.
bool fills_storage(const at::Tensor& tensor);

}  // namespace pipewright

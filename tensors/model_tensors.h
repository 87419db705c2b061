// ModelTensors lists each parameter and buffer of a module once, however many names it has.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>
#include <torch/nn/module.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "tensors/buffer_mirrors.h"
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

  // While this lives, each parameter looks the same on every rank, whether and how the rank holds it: it has no
  // contents, the dtype that it came in, and the label of the module's device. Buffers on a GPU are their mirrors.
  class FakeMode {
   public:
    explicit FakeMode(ModelTensors& model);
    FakeMode(const FakeMode&) = delete;
    FakeMode& operator=(const FakeMode&) = delete;
    ~FakeMode();

   private:
    ModelTensors& model_;
  };

  // While this lives, the entry of each buffer that the program has on a GPU is up to date, and may be written to.
  class BuffersOnHost {
   public:
    explicit BuffersOnHost(ModelTensors& model) : model_(model) { model.mirrors_.pull(); }
    BuffersOnHost(const BuffersOnHost&) = delete;
    BuffersOnHost& operator=(const BuffersOnHost&) = delete;
    ~BuffersOnHost();

   private:
    ModelTensors& model_;
  };

  // Gives each parameter a storage of its own, so that it can be freed alone. Throws if two of them overlap.
  explicit ModelTensors(const torch::nn::Module& module);

  // Orders the tensors, and the names of each, by their places. Call it before anything holds an index.
  void sort(absl::FunctionRef<int(const std::string& name)> place_of);

  const std::vector<Entry>& parameters() const { return parameters_; }
  const std::vector<Entry>& buffers() const { return buffers_; }
  // Returns the device that the program has put the module on. Step functions see it, wherever the stages run.
  at::Device device() const { return device_; }
  // Moves what the program has put on any GPU to this one.
  void move_to(at::Device gpu);

  // Makes a 16-bit parameter its own fp32 master, on the ranks that lack its contents too. Leaves any other as it is.
  void widen(int parameter);
  // Gives a parameter a part of itself as its contents, or all of itself again.
  void hold_part(int parameter, const at::Tensor& part);
  void hold_whole(int parameter, const at::Tensor& whole);
  // Returns the parameter's type with the sizes of the whole, in the dtype that it has now.
  TensorType whole_type(int parameter) const;
  // Returns the parameter's type as the program gave it.
  TensorType given_type(int parameter) const;

  bool is_transient(const Entry& entry) const { return transient_.contains(entry.name()); }
  // Returns, for each parameter, whether it requires a gradient now.
  std::vector<bool> trainable() const;

  // Returns the parameters whose shape the program has changed since `accept_sizes`.
  std::vector<int> resized() const;
  void check_not_resized() const;
  void accept_sizes();

  // Returns a parameter as it is outside fake mode.
  const at::Tensor& real_parameter(int parameter) const {
    return real_parameters_.empty() ? parameters_[parameter].tensor : real_parameters_[parameter];
  }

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
  at::Device device_ = at::kCPU;
  BufferMirrors mirrors_;
  absl::flat_hash_map<int, at::ScalarType> given_dtypes_;  // The key is a parameter that has been widened.
  absl::flat_hash_map<int, TensorType> wholes_;            // The key is a parameter of which the rank holds a part.
  std::vector<TensorType> accepted_;
  std::vector<c10::Storage> fake_storages_;
  std::vector<at::Tensor> real_parameters_;
  Storages parameter_storages_;
  Storages buffer_storages_;
};

// Returns whether the parameter has only this rank's part of its contents.
bool is_part(const at::Tensor& parameter);

// Returns null for a tensor that has no storage, such as a sparse one.
inline const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// Returns whether `tensor` covers all of its storage, with each element once.
bool fills_storage(const at::Tensor& tensor);

}  // namespace pipewright

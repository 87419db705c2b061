#include "tensors/model_tensors.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <absl/strings/str_cat.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "pipewright/error.h"
#include "tensors/contents.h"
#include "tensors/deferred.h"
#include "tensors/device_label.h"

namespace pipewright {
namespace {

// Autograd keeps a name for each leaf, which outlasts the model that has cut it.
constexpr std::string_view kPartName = "a part of a parameter";

std::vector<ModelTensors::Entry> distinct(const torch::OrderedDict<std::string, at::Tensor>& named) {
  std::vector<ModelTensors::Entry> entries;
  absl::flat_hash_map<const c10::TensorImpl*, size_t> seen;
  for (const auto& item : named) {
    honour_label(item.value());
    if (item.value().is_meta()) {
      throw Error(absl::StrCat("'", item.key(),
                               "' is on the meta device. Build the module on the CPU, on a GPU, or inside `deferred`. "
                               "To plan without weights, call `trace`."));
    }
    if (is_part(item.value()) || (lacks_contents(item.value()) && source_of(item.value()) == nullptr)) {
      throw Error(absl::StrCat("'", item.key(),
                               "' lives on another rank: an earlier DistributedModel has spread this module. Build a "
                               "new module, and fill it from that model's gather_state()."));
    }
    const auto [found, fresh] = seen.try_emplace(item.value().unsafeGetTensorImpl(), entries.size());
    if (fresh) entries.push_back({item.value(), {}});
    entries[found->second].names.push_back(item.key());
  }
  return entries;
}

struct Widened final : Source {
  explicit Widened(at::Tensor narrow) : narrow(std::move(narrow)) {}
  at::Tensor read(const TensorType& type) const override { return contents_of(narrow).to(type.dtype); }

  at::Tensor narrow;
};

}  // namespace

bool is_part(const at::Tensor& parameter) { return parameter.name() == kPartName; }

bool fills_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.storage_offset() == 0 &&
         tensor.storage().nbytes() == tensor.nbytes();
}

ModelTensors::ModelTensors(const torch::nn::Module& module)
    : parameters_(distinct(module.named_parameters())), buffers_(distinct(module.named_buffers())) {
  for (const Entry& parameter : parameters_) {
    if (!parameter.tensor.is_cpu()) device_ = parameter.tensor.device();
  }
  for (Entry& buffer : buffers_) {
    fill_deferred(buffer.tensor);
    if (buffer.tensor.is_cpu()) continue;
    if (buffer.tensor.layout() != at::kStrided)
      throw Error(absl::StrCat("buffer '", buffer.name(), "' is sparse and on a GPU. Leave it on the CPU."));
    buffer.tensor = mirrors_.add(buffer.tensor);
  }
  mirrors_.pull();
  if (const auto* marked = dynamic_cast<const HasTransientBuffers*>(&module)) transient_ = marked->transient_buffers;
  separate_parameters();
  index_parameters();
}

void ModelTensors::move_to(at::Device gpu) {
  mirrors_.move_to(gpu);
  if (!device_.is_cpu()) device_ = gpu;
  for (const auto& [parameter, names] : parameters_) {
    if (!parameter.is_cpu() && parameter.device() != gpu) replace_contents(parameter, parameter.detach().to(gpu));
  }
}

void ModelTensors::widen(int parameter) {
  const at::Tensor& tensor = parameters_[parameter].tensor;
  if (!is_16_bit(tensor.scalar_type())) return;
  given_dtypes_[parameter] = tensor.scalar_type();
  if (tensor.grad().defined()) tensor.mutable_grad() = tensor.grad().to(at::kFloat);
  if (!lacks_contents(tensor)) return replace_contents(tensor, tensor.tensor_data().to(at::kFloat));

  TensorType type = TensorType::of(tensor);
  type.dtype = at::kFloat;
  const at::Tensor wide = without_contents(type, source_of(tensor) != nullptr
                                                     ? deferred_storage(std::make_shared<Widened>(tensor.tensor_data()))
                                                     : tensor.storage());
  set_label(wide, tensor.device());
  replace_contents(tensor, wide);
}

void ModelTensors::hold_part(int parameter, const at::Tensor& part) {
  const at::Tensor& tensor = parameters_[parameter].tensor;
  wholes_.try_emplace(parameter, TensorType::of(tensor));
  replace_contents(tensor, part);
  torch::autograd::impl::set_name(tensor, std::string(kPartName));
  accepted_[parameter] = TensorType::of(tensor);
}

void ModelTensors::hold_whole(int parameter, const at::Tensor& whole) {
  const at::Tensor& tensor = parameters_[parameter].tensor;
  const TensorType type = whole_type(parameter);
  replace_contents(tensor, at::empty_strided(type.sizes, type.strides, whole.options()).copy_(whole));
  torch::autograd::impl::set_name(tensor, "");
  wholes_.erase(parameter);
  accepted_[parameter] = type;
}

TensorType ModelTensors::whole_type(int parameter) const {
  TensorType type = TensorType::of(parameters_[parameter].tensor);
  if (const auto whole = wholes_.find(parameter); whole != wholes_.end()) {
    type.sizes = whole->second.sizes;
    type.strides = whole->second.strides;
  }
  return type;
}

TensorType ModelTensors::given_type(int parameter) const {
  TensorType type = whole_type(parameter);
  const auto given = given_dtypes_.find(parameter);
  if (given != given_dtypes_.end() && type.dtype == at::kFloat) type.dtype = given->second;
  return type;
}

// A copy can fail only on a GPU that is broken already, and the next use of that says so.
ModelTensors::BuffersOnHost::~BuffersOnHost() {
  try {
    model_.mirrors_.push();
  } catch (const std::exception& error) {
    TORCH_WARN("Pipewright: the buffers on the GPU could not be updated: ", error.what());
  }
}

void ModelTensors::sort(absl::FunctionRef<int(const std::string&)> place_of) {
  for (std::vector<Entry>* entries : {&parameters_, &buffers_}) {
    for (Entry& entry : *entries) std::ranges::sort(entry.names, {}, place_of);
    std::ranges::sort(*entries, {}, [&](const Entry& entry) { return place_of(entry.name()); });
  }
  index_parameters();
}

void ModelTensors::index_parameters() {
  index_storages();
  accept_sizes();
  fake_storages_.clear();
  for (const Entry& parameter : parameters_) {
    fake_storages_.push_back(
        forbidden_storage(absl::StrCat("raw access to the memory of parameter '", parameter.name(),
                                       "' (data_ptr, accessor, printing) cannot be recorded. Use "
                                       "operators, or do it between steps through local_parameters().")));
  }
}

ModelTensors::FakeMode::FakeMode(ModelTensors& model) : model_(model) {
  model.index_storages();
  model.mirrors_.stand_in();
  for (int i = 0; i < std::ssize(model.parameters_); ++i) {
    const at::Tensor& parameter = model.parameters_[i].tensor;
    model.real_parameters_.push_back(parameter.tensor_data());
    replace_contents(parameter, without_contents(model.given_type(i), model.fake_storages_[i]));
    if (!model.device_.is_cpu()) set_label(parameter, model.device_);
    model.parameter_storages_[storage_of(parameter)] = i;
  }
}

ModelTensors::FakeMode::~FakeMode() {
  for (size_t i = 0; i < model_.parameters_.size(); ++i)
    replace_contents(model_.parameters_[i].tensor, model_.real_parameters_[i]);
  model_.real_parameters_.clear();
  model_.mirrors_.stand_down();
}

void ModelTensors::separate_parameters() {
  absl::flat_hash_map<const c10::StorageImpl*, std::vector<const Entry*>> sharing;
  for (const Entry& parameter : parameters_) {
    if (parameter.tensor.layout() != at::kStrided) {
      throw Error(absl::StrCat("parameter '", parameter.name(), "' is sparse. Make it dense, or a buffer."));
    }
    std::vector<const Entry*>& others = sharing[storage_of(parameter.tensor)];
    for (const Entry* other : others) {
      const bool apart = !lacks_contents(parameter.tensor) &&
                         at::get_overlap_status(parameter.tensor, other->tensor) == at::MemOverlapStatus::No;
      if (apart) continue;
      throw Error(absl::StrCat("parameters '", other->name(), "' and '", parameter.name(),
                               "' are different tensors in the same memory. To tie them, use one tensor for both."));
    }
    others.push_back(&parameter);
  }
  for (const Entry& parameter : parameters_) {
    if (lacks_contents(parameter.tensor) || fills_storage(parameter.tensor)) continue;
    parameter.tensor.set_data(parameter.tensor.detach().clone());
  }
}

std::vector<bool> ModelTensors::trainable() const {
  std::vector<bool> result;
  result.reserve(parameters_.size());
  for (const Entry& parameter : parameters_) result.push_back(parameter.tensor.requires_grad());
  return result;
}

std::vector<int> ModelTensors::resized() const {
  std::vector<int> indices;
  for (int i = 0; i < std::ssize(parameters_); ++i) {
    if (parameters_[i].tensor.sizes() != at::IntArrayRef(accepted_[i].sizes)) indices.push_back(i);
  }
  return indices;
}

void ModelTensors::check_not_resized() const {
  const std::vector<int> indices = resized();
  if (indices.empty()) return;
  const Entry& parameter = parameters_[indices.front()];
  throw Error(absl::StrCat("parameter '", parameter.name(), "' was ", accepted_[indices.front()].to_string(),
                           " and is now ", TensorType::of(parameter.tensor).to_string(),
                           ", but the plan, its gradient and its optimizer state are for what it was. Resize "
                           "it before the first step, as with resize_token_embeddings."));
}

void ModelTensors::accept_sizes() {
  accepted_.clear();
  for (const Entry& parameter : parameters_) accepted_.push_back(TensorType::of(parameter.tensor));
}

void ModelTensors::index_storages() {
  const auto index = [](const std::vector<Entry>& entries, Storages& storages) {
    storages.clear();
    for (int i = 0; i < std::ssize(entries); ++i) storages.emplace(storage_of(entries[i].tensor), i);
    storages.erase(nullptr);
  };
  index(parameters_, parameter_storages_);
  index(buffers_, buffer_storages_);
}

std::optional<int> ModelTensors::find(const Storages& storages, const at::Tensor& tensor) {
  const auto found = storages.find(storage_of(tensor));
  return found == storages.end() ? std::nullopt : std::optional(found->second);
}

std::string ModelTensors::module_of(int parameter) const {
  if (parameter < 0) return "";
  const std::string& name = parameters_[parameter].name();
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

std::string ModelTensors::describe_place(int parameter) const {
  if (parameter < 0) return "before the first parameter";
  const std::string module = module_of(parameter);
  return module.empty() ? absl::StrCat("at or after parameter '", parameters_[parameter].name(), "'")
                        : absl::StrCat("in or after module '", module, "'");
}

}  // namespace pipewright

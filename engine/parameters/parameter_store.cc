#include "engine/parameters/parameter_store.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "engine/memory/allocator.h"
#include "engine/parameters/relocation.h"
#include "engine/parameters/same_module.h"
#include "engine/transport/collectives.h"
#include "tensors/contents.h"
#include "tensors/deferred.h"

namespace pipewright {
namespace {

// Returns a view of the buffer that a transfer can fill, or nothing if its layout is not strided.
std::optional<at::Tensor> fillable(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return std::nullopt;
  return without_repeats(tensor.detach());
}

}  // namespace

ParameterStore::ParameterStore(Mesh& mesh, std::shared_ptr<torch::nn::Module> module,
                               std::shared_ptr<ModelTensors> tensors)
    : mesh_(mesh),
      module_(std::move(module)),
      tensors_(std::move(tensors)),
      placement_(Placement::unplanned(mesh.layout().partitions(), static_cast<int>(tensors_->parameters().size()))),
      parts_(mesh, tensors_->parameters().size()) {
  mesh.job().abort_on_error([&] {
    connect_shards();
    tensors_->move_to(mesh.device().get());
    const ModelTensors::BuffersOnHost buffers(*tensors_);
    std::vector<Shared> shared;
    for (const at::Tensor& contents : contents_or_seeds(*tensors_)) {
      if (const auto tensor = fillable(contents)) shared.push_back({*tensor, 0});
    }
    broadcast_all(mesh.job().world(), shared);
  });
}

void ParameterStore::connect_shards() {
  if (const Layout& layout = mesh_.layout();
      mesh_.config().shard_optimizer_state() && layout.replicas() > layout.shards()) {
    const std::vector<int> copies = layout.ranks_where([&](Place other) {
      return other.partition == mesh_.partition() && other.tensor_rank == mesh_.tensor_rank() &&
             other.replica % layout.shards() == mesh_.replica() % layout.shards();
    });
    shards_.emplace(mesh_.device().group(Job::Purpose::kGradients, copies), mesh_.device().get(), bucket_bytes());
  }
}

void ParameterStore::lay_out(proto::Config resolved) {
  ABSL_CHECK(!plan_);
  mesh_.lay_out(std::move(resolved));
  placement_ = Placement::unplanned(mesh_.layout().partitions(), static_cast<int>(tensors_->parameters().size()));
  mesh_.job().abort_on_error([&] { connect_shards(); });
}

PipelineRank ParameterStore::pipeline_rank() const {
  const at::Device device = plan_ ? mesh_.device().get() : tensors_->device();
  return {*tensors_, placement_, mesh_.pipeline(), device, device.is_cpu() ? mesh_.pipeline() : mesh_.links(), copies_,
          mesh_,     parts_};
}

bool ParameterStore::is_counted_here(int parameter) const {
  return placement_.holders(parameter).front() == mesh_.partition() && parts_.is_first_with_part(parameter);
}

void ParameterStore::make_masters(const std::vector<bool>& trainable) {
  for (int parameter = 0; has_mixed_precision() && parameter < std::ssize(trainable); ++parameter) {
    if (trainable[parameter]) tensors_->widen(parameter);
  }
}

int64_t ParameterStore::bytes() const {
  int64_t bytes = copies_.bytes();
  for (const auto* entries : {&tensors_->parameters(), &tensors_->buffers()}) {
    for (const auto& [tensor, names] : *entries) bytes += lacks_contents(tensor) ? 0 : TensorType::of(tensor).bytes();
  }
  return bytes;
}

void ParameterStore::take_up_resizing(Claim& claim, bool has_trained) {
  const std::vector<int> resized = tensors_->resized();
  if (resized.empty()) return;
  if (has_trained || (plan_ && mesh_.model_copy().size() > 1)) {
    if (claim.call != Call::kEvalStep) claim.attempt([&] { tensors_->check_not_resized(); });
    return;
  }
  Digest types;
  std::vector<Shared> shared;
  for (const int index : resized) {
    const at::Tensor& parameter = tensors_->parameters()[index].tensor;
    types.add(index).add(TensorType::of(parameter).to_string());
    if (!lacks_contents(parameter)) shared.push_back({parameter.detach(), 0});
  }
  Claim same = claim;
  same.arguments = types.value();
  same.arguments_are = "parameters resized";
  agree(mesh_.job(), same);
  mesh_.job().abort_on_error([&] { broadcast_all(mesh_.job().world(), shared); });
  tensors_->accept_sizes();
}

void ParameterStore::adopt(proto::Plan plan, const Optimizers& optimizers) {
  Placement next(plan);
  Parts next_parts(mesh_, *tensors_, plan);
  relocate(*this, next, next_parts, optimizers, [&](int index) {
    return absl::StrCat("parameter '", tensors_->parameters()[index].name(), "' lives on rank ",
                        mesh_.layout().rank_of({next.holders(index).front(), mesh_.replica(), mesh_.tensor_rank()}),
                        ", and this is rank ", mesh_.job().rank(),
                        ". Use the module inside its own model's train_step, eval_step or run; read parameters "
                        "with local_parameters() or gather_state(), and save them with save_weights().");
  });
  placement_ = std::move(next);
  parts_ = std::move(next_parts);
  plan_ = std::move(plan);
  for (const auto& [parameter, names] : tensors_->parameters()) {
    fill_deferred(parameter);
    if (lacks_contents(parameter) || parameter.device() == mesh_.device().get()) continue;
    replace_contents(parameter, parameter.tensor_data().to(mesh_.device().get()));
    if (parameter.grad().defined()) parameter.mutable_grad() = parameter.grad().to(mesh_.device().get());
  }
  for (const auto& [parameter, tensor, is_elementwise] : std::exchange(unfilled_, {}))
    fill_with(parameter, tensor, is_elementwise);
  copies_ = {};
  release_free_memory();
}

void ParameterStore::fill_with(int parameter, const at::Tensor& tensor, bool is_elementwise) {
  if (!plan_is_final()) {
    unfilled_.emplace_back(parameter, tensor, is_elementwise);
  } else if (placement_.holds(mesh_.partition(), parameter)) {
    fill_deferred(tensor);
    if (is_elementwise && cuts_state(parameter)) replace_contents(tensor, own_state(parameter, tensor).tensor_data());
  }
}

at::Tensor ParameterStore::own_state(int parameter, const at::Tensor& state) const {
  const bool is_whole = state.sizes() == at::IntArrayRef(tensors_->whole_type(parameter).sizes);
  const at::Tensor part = is_whole && parts_.is_cut(parameter) ? parts_.cut(parameter, state) : state;
  return shards_ ? shards_->cut(part, TensorType::of(tensors_->parameters()[parameter].tensor)) : part;
}

at::Tensor ParameterStore::whole_state(int parameter, const at::Tensor& state) const {
  at::Tensor part = own_state(parameter, state);
  if (shards_) part = shards_->join(part, TensorType::of(tensors_->parameters()[parameter].tensor));
  return parts_.is_cut(parameter) ? parts_.join(parameter, part) : part;
}

void ParameterStore::note_changed_buffer(int buffer) {
  if (mesh_.layout().replicas() > 1) differing_buffers_.insert(buffer);
}

void ParameterStore::align_buffers() {
  std::vector<Shared> shared;
  for (const int buffer : std::exchange(differing_buffers_, {})) {
    if (const auto tensor = fillable(tensors_->buffers()[buffer].tensor)) shared.push_back({*tensor, 0});
  }
  broadcast_all(mesh_.replicas(), shared);
}

}  // namespace pipewright

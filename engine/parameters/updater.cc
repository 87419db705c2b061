#include "engine/parameters/updater.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <c10/util/Type.h>

#include "engine/parameters/foreign_optimizer.h"
#include "engine/parameters/offloaded_step.h"
#include "engine/parameters/optimizer_reach.h"
#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/optimizer_step.h"
#include "pipewright/error.h"
#include "tensors/contents.h"

namespace pipewright {

double Updater::clip(double max_norm) {
  sample_.reset();
  return norm_.clip(max_norm);
}

void Updater::update(torch::optim::Optimizer& optimizer, bool skip) {
  if (const auto sample = std::exchange(sample_, std::nullopt)) clipped_by_user_ = sample->has_shrunk();
  remote_gradients_.stop();
  norm_.forget();
  const auto options = options_by_parameter(*store_.tensors(), optimizer);
  for (int parameter = 0; !skip && parameter < std::ssize(options); ++parameter) {
    const bool is_stepped =
        options[parameter] != nullptr && store_.tensors()->parameters()[parameter].tensor.grad().defined();
    if (is_stepped) store_.copies().drop(parameter);
  }
  if (!skip) {
    cut_whole_state(optimizer);
    store_.shards() ? store_.shards()->step(*store_.tensors(), optimizer, [&] { step(optimizer); }) : step(optimizer);
  }
  for (const at::Tensor& parameter : parameters_of(optimizer)) parameter.mutable_grad().reset();
  std::erase_if(sparse_rows_, [&](const auto& entry) { return options[entry.first] != nullptr; });
  note_state(optimizer);
}

// Adagrad makes its state when it is constructed, and a program may have loaded some.
void Updater::cut_whole_state(torch::optim::Optimizer& optimizer) const {
  if (!store_.shards() && !store_.mesh().layout().splits_parameters()) return;
  const ParameterStates states = read_states(optimizer);
  for (int index = 0; index < std::ssize(store_.tensors()->parameters()); ++index) {
    const at::Tensor& parameter = store_.tensors()->parameters()[index].tensor;
    const auto state = states.find(parameter.unsafeGetTensorImpl());
    if (!parameter.grad().defined() || state == states.end()) continue;
    for (const auto& [name, tensor] : state->second.tensors) {
      const at::Tensor own = is_shardable(name) ? store_.own_state(index, tensor) : tensor;
      if (!own.is_same(tensor)) replace_contents(tensor, own);
    }
  }
}

void Updater::step(torch::optim::Optimizer& optimizer) {
  Mesh& mesh = store_.mesh();
  if (offloads_state(mesh)) return step_offloaded(optimizer, mesh.device().get());
  move_state_to_parameters(optimizer);
  const ForeignOptimizer* foreign = ForeignOptimizer::of(optimizer);
  if (!sparse_rows_.empty() && foreign != nullptr && foreign->needs_sparse_gradients()) {
    const auto options = options_by_parameter(*store_.tensors(), optimizer);
    for (const auto& [parameter, rows] : sparse_rows_) {
      at::Tensor& gradient = store_.tensors()->parameters()[parameter].tensor.mutable_grad();
      if (options[parameter] != nullptr && gradient.defined()) gradient = to_sparse_rows(gradient, rows);
    }
  }

  // Only rank 0 warns, so only it need find out.
  if (mesh.layout().partitions() == 1 || store_.shards() || mesh.job().rank() != 0) return step_optimizer(optimizer);
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  const std::string kind = foreign != nullptr ? foreign->kind() : c10::demangle(typeid(optimizer).name());
  if (parameters.size() < 2 || !checked_.emplace(kind, parameters.front().unsafeGetTensorImpl()).second)
    return step_optimizer(optimizer);
  if (!step_and_see_reach(optimizer)) return;
  mesh.warn_once(
      kind,
      absl::StrCat(
          "the optimizer ", absl::StripPrefix(kind, "python."),
          " appears to update each parameter by what it sees of the others, such as a norm of all gradients, or could "
          "not be tried for that. Each partition steps it on its own parameters, so its updates may differ from one "
          "process's. Turn off its clipping and call model.clip_grad_norm, use another optimizer, or set "
          "partitions=1."));
}

void Updater::add_sparse_rows(const SparseRows& rows) {
  for (const auto& [parameter, own] : rows) sparse_rows_[parameter].insert(own.begin(), own.end());
}

void Updater::watch_gradients(bool samples) {
  if (samples) sample_.emplace(*store_.tensors());
  if (has_read_) return;
  remote_gradients_.watch(*store_.tensors(), [this](const std::string& parameter) {
    has_read_ = true;
    warn_of({.read = true, .clipped = false}, parameter);
  });
}

void Updater::stop_watching() {
  norm_.forget();
  sample_.reset();
  remote_gradients_.stop();
}

Updater::Misuse Updater::take_misuse() {
  return {has_read_ && !std::exchange(has_told_of_read_, true),
          clipped_by_user_.defined() && std::exchange(clipped_by_user_, {}).item<bool>()};
}

void Updater::warn_of(Misuse misuse, const std::string& parameter) const {
  if (misuse.read) {
    store_.mesh().warn_once(
        "remote gradient",
        absl::StrCat("the program read the gradient of ", parameter.empty() ? "a parameter" : "'" + parameter + "'",
                     ", which lives on another rank, and so has none here. A norm or a log over the module's "
                     "parameters() covers one partition only. Use model.clip_grad_norm, which returns the whole norm, "
                     "or model.gather_gradients; to work on this rank's gradients, loop over model.local_parameters."));
  }
  if (misuse.clipped) {
    store_.mesh().warn_once(
        "clipping",
        "the program scaled the gradients down before an update. If that was LibTorch's clip_grad_norm_, "
        "each rank clipped by the norm of its own part, which is wrong. Call model.clip_grad_norm.");
  }
}

void Updater::note_state(torch::optim::Optimizer& optimizer) {
  const auto options = options_by_parameter(*store_.tensors(), optimizer);
  for (int index = 0; index < std::ssize(options); ++index) {
    if (options[index] == nullptr) continue;
    const at::Tensor& parameter = store_.tensors()->parameters()[index].tensor;
    // Adagrad makes its state when it is constructed, and `resume` may come before the parameters are spread.
    if (lacks_contents(parameter) && store_.plan_is_final()) erase_state(optimizer, parameter);
    state_bytes_.erase(index);
    if (!pipewright::has_state(optimizer, parameter)) continue;
    const TensorType type = TensorType::of(parameter);
    state_bytes_[index] =
        state_tensors(*options[index]) * (store_.shards() ? store_.shards()->type_of(type) : type).bytes();
  }
}

void Updater::check_state_follows(const Optimizers& optimizers) const {
  std::map<int, int64_t> left_behind = state_bytes_;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    read_states(optimizer);  // It throws now, while a failure does not end the job.
    const auto options = options_by_parameter(*store_.tensors(), optimizer);
    std::erase_if(left_behind, [&](const auto& entry) { return options[entry.first] != nullptr; });
  }
  if (left_behind.empty()) return;
  throw Error(absl::StrCat("an optimizer has state for '",
                           store_.tensors()->parameters()[left_behind.begin()->first].name(),
                           "', which would be left behind if that moved. Pass the optimizer to prepare."));
}

int64_t Updater::state_bytes() const {
  int64_t bytes = 0;
  for (const auto& [parameter, state] : state_bytes_) bytes += state;
  return offloads_state(store_.mesh()) ? 0 : bytes;
}

}  // namespace pipewright

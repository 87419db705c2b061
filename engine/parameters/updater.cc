#include "engine/parameters/updater.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "engine/parameters/clipping.h"
#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/optimizer_step.h"
#include "pipewright/error.h"
#include "tensors/contents.h"

namespace pipewright {

double Updater::clip(double max_norm) {
  sample_.reset();
  return clip_gradients(*store_.tensors(), store_.placement(), store_.mesh().pipeline(), store_.mesh().device(),
                        max_norm);
}

void Updater::update(torch::optim::Optimizer& optimizer, bool skip) {
  if (const auto sample = std::exchange(sample_, std::nullopt)) clipped_by_user_ = sample->has_shrunk();
  move_state_to_parameters(optimizer);
  if (!skip) store_.shards() ? store_.shards()->step(*store_.tensors(), optimizer) : step_optimizer(optimizer);
  for (const at::Tensor& parameter : parameters_of(optimizer)) parameter.mutable_grad().reset();
  note_state(optimizer);
}

bool Updater::take_clipped_by_user() {
  return clipped_by_user_.defined() && std::exchange(clipped_by_user_, {}).item<bool>();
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
  return bytes;
}

}  // namespace pipewright

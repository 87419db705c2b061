#include "pipewright/distributed_model.h"

#include <absl/strings/str_cat.h>

#include <bit>
#include <set>

#include "engine/call_scope.h"
#include "engine/checkpoints.h"
#include "engine/gathers.h"
#include "engine/launch/background_task.h"
#include "engine/model_core.h"
#include "engine/stepper.h"
#include "engine/update/optimizer_state.h"
#include "engine/update/optimizer_step.h"
#include "engine/weights.h"
#include "tracer/placeholder.h"

namespace pipewright {

struct DistributedModel::Impl {
  explicit Impl(ModelCore created) : core(std::move(created)), stepper(core) {}
  ~Impl() { await_background_task(); }

  // For a call that cannot come between accumulated batches.
  Claim claim_outside_sum(Call call) const {
    Claim claim = core.claim(call);
    if (!claim.failure && stepper.accumulating()) {
      claim.failure = std::make_exception_ptr(
          Error("the gradients are not finished: the last train_step had `accumulate`. Call it once without."));
    }
    return claim;
  }

  // An optimizer that was made from local_parameters() would never see what a later plan brought here.
  void check_follows_plan(const torch::optim::Optimizer& optimizer) const {
    std::set<const c10::TensorImpl*> held;
    for (const at::Tensor& parameter : parameters_of(optimizer)) held.insert(parameter.unsafeGetTensorImpl());
    if (!handed_out.contains(held)) return;
    for (const ModelTensors::Entry& parameter : core.tensors()->parameters()) {
      if (!parameter.tensor.grad().defined() || held.contains(parameter.tensor.unsafeGetTensorImpl())) continue;
      throw Error(absl::StrCat("the optimizer was made from local_parameters() under an earlier plan, and '",
                               parameter.name(),
                               "' has moved to this rank since. Make it from the module's parameters()."));
    }
  }

  ModelCore core;
  Stepper stepper;
  Damaged damaged;
  // What local_parameters() has returned.
  std::set<std::set<const c10::TensorImpl*>> handed_out;
};

DistributedModel::DistributedModel(const World& world, std::shared_ptr<torch::nn::Module> module,
                                   const Config& config) {
  const CallScope scope;
  impl_ = std::make_unique<Impl>(ModelCore::create(job_of(world), std::move(module), config.message()));
}

DistributedModel::DistributedModel(DistributedModel&&) noexcept = default;
DistributedModel& DistributedModel::operator=(DistributedModel&&) noexcept = default;
DistributedModel::~DistributedModel() = default;

StepResult DistributedModel::train(const Binder& bind, StepOptions options) {
  return impl_->stepper.train(bind, options);
}
StepResult DistributedModel::evaluate(const Binder& bind) { return impl_->stepper.evaluate(bind); }
void DistributedModel::plan_for(const Binder& bind, const Optimizers& optimizers) {
  impl_->stepper.prepare(bind, optimizers);
}
NamedTensors DistributedModel::run(const std::function<NamedTensors()>& code) { return impl_->stepper.run(code); }

double DistributedModel::clip_grad_norm(double max_norm) {
  const CallScope scope;
  Claim claim = impl_->claim_outside_sum(Call::kClipGradNorm);
  agree_after(impl_->core.job(), claim, [&] {
    if (!(max_norm >= 0)) throw Error(absl::StrCat("clip_grad_norm was given ", max_norm, ". A norm is 0 or more."));
    claim.arguments = std::bit_cast<uint64_t>(max_norm);
    claim.describe = [=] { return absl::StrCat("max_norm ", max_norm); };
  });
  return impl_->core.job().or_end([&] { return impl_->stepper.clip(max_norm); });
}

bool DistributedModel::update(torch::optim::Optimizer& optimizer) {
  const CallScope scope;
  Claim claim = impl_->claim_outside_sum(Call::kUpdate);
  agree_after(impl_->core.job(), claim, [&] {
    impl_->core.tensors()->check_not_resized();
    check_optimizer(optimizer);
    if (impl_->core.shares()) Shares::check(optimizer);
    impl_->check_follows_plan(optimizer);
    claim.arguments = digest_of(optimizer);
    claim.arguments_are = "optimizers or learning rates";
  });
  return impl_->core.job().or_end([&] { return impl_->stepper.update(optimizer); });
}

int DistributedModel::partition() const { return impl_->core.partition(); }
int DistributedModel::replica() const { return impl_->core.replica(); }
int DistributedModel::replicas() const { return impl_->core.layout().replicas(); }
Slice DistributedModel::replica_slice() const { return {replica(), replicas()}; }

Plan DistributedModel::plan() const {
  const std::optional<proto::Plan>& plan = impl_->core.plan();
  if (!plan) throw Error("there is no plan yet. prepare makes it, or else the first train_step or eval_step.");
  return Plan(*plan);
}

NamedTensors DistributedModel::local_parameters() const {
  NamedTensors local;
  std::set<const c10::TensorImpl*> tensors;
  for (const auto& [tensor, names] : impl_->core.tensors()->parameters()) {
    if (lacks_contents(tensor)) continue;
    local[names.front()] = tensor;
    tensors.insert(tensor.unsafeGetTensorImpl());
  }
  impl_->handed_out.insert(std::move(tensors));
  return local;
}

at::Tensor DistributedModel::gather_replicas(const at::Tensor& rows) {
  const CallScope scope;
  return pipewright::gather_replicas(impl_->core, rows);
}

NamedTensors DistributedModel::gather_state() {
  const CallScope scope;
  ModelCore& core = impl_->core;
  agree(core.job(), core.claim(Call::kGatherState));
  return core.job().or_end([&] { return pipewright::gather_state(core); });
}

NamedTensors DistributedModel::gather_gradients() {
  const CallScope scope;
  agree(impl_->core.job(), impl_->claim_outside_sum(Call::kGatherGradients));
  return impl_->core.job().or_end([&] { return pipewright::gather_gradients(impl_->core); });
}

LoadReport DistributedModel::load_weights(const std::filesystem::path& safetensors_file_or_folder,
                                          const LoadOptions& options) {
  const CallScope scope;
  return pipewright::load_weights(impl_->core, impl_->claim_outside_sum(Call::kLoadWeights), safetensors_file_or_folder,
                                  options);
}

void DistributedModel::save_weights(const std::filesystem::path& safetensors_file) {
  const CallScope scope;
  pipewright::save_weights(impl_->core, impl_->claim_outside_sum(Call::kSaveWeights), safetensors_file);
}

void DistributedModel::save_checkpoint(const std::filesystem::path& dir, const Optimizers& optimizers,
                                       const CheckpointOptions& options) {
  const CallScope scope;
  await_background_task();
  pipewright::save_checkpoint(impl_->core, impl_->stepper, impl_->claim_outside_sum(Call::kSaveCheckpoint), dir,
                              optimizers, options, impl_->damaged);
}

void DistributedModel::wait_for_checkpoint() {
  const CallScope scope;
  await_background_task();
  agree(impl_->core.job(), impl_->core.claim(Call::kWaitForCheckpoint));
}

std::optional<Resumed> DistributedModel::resume(const std::filesystem::path& dir, const Optimizers& optimizers) {
  const CallScope scope;
  await_background_task();
  return pipewright::resume(impl_->core, impl_->stepper, impl_->claim_outside_sum(Call::kResume), dir, optimizers,
                            impl_->damaged);
}

}  // namespace pipewright

#include "pipewright/distributed_model.h"

#include <absl/strings/str_cat.h>

#include <bit>
#include <set>

#include "engine/parameters/gathers.h"
#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/parameters/parameter_norms.h"
#include "engine/parameters/parameter_store.h"
#include "engine/parameters/relocation.h"
#include "engine/saving/checkpoints.h"
#include "engine/saving/weights.h"
#include "engine/step/agreed_model.h"
#include "engine/step/call_scope.h"
#include "engine/step/stepper.h"
#include "launcher/background_task.h"
#include "tensors/contents.h"

namespace pipewright {

struct DistributedModel::Impl {
  Impl(std::shared_ptr<Job> job, std::shared_ptr<torch::nn::Module> module, AgreedModel agreed,
       const proto::Config& given)
      : mesh(std::move(job), std::move(agreed.resolved)),
        store(mesh, std::move(module), std::move(agreed.tensors)),
        stepper(store, given) {}
  ~Impl() { await_background_task(); }

  // Starts the claim for a call that cannot come between accumulated batches.
  Claim claim_outside_sum(Call call) const {
    Claim claim = mesh.claim(call);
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
    for (const ModelTensors::Entry& parameter : store.tensors()->parameters()) {
      if (!parameter.tensor.grad().defined() || held.contains(parameter.tensor.unsafeGetTensorImpl())) continue;
      throw Error(absl::StrCat("the optimizer was made from local_parameters() under an earlier plan, and '",
                               parameter.name(),
                               "' has moved to this rank since. Make it from the module's parameters()."));
    }
  }

  Mesh mesh;
  ParameterStore store;
  Stepper stepper;
  Damaged damaged;
  // This holds each set of parameters that local_parameters() has returned.
  std::set<std::set<const c10::TensorImpl*>> handed_out;
};

DistributedModel::DistributedModel(const World& world, std::shared_ptr<torch::nn::Module> module,
                                   const Config& config) {
  const CallScope scope;
  AgreedModel agreed = agree_on_model(*job_of(world), module.get(), config.message());
  impl_ = std::make_unique<Impl>(job_of(world), std::move(module), std::move(agreed), config.message());
}

DistributedModel::DistributedModel(DistributedModel&&) noexcept = default;
DistributedModel& DistributedModel::operator=(DistributedModel&&) noexcept = default;
DistributedModel::~DistributedModel() = default;

StepResult DistributedModel::train(const detail::BindBatch& bind, const StepOptions& options) {
  return impl_->stepper.train(bind, options);
}
StepResult DistributedModel::evaluate(const detail::BindBatch& bind) { return impl_->stepper.evaluate(bind); }
Verification DistributedModel::compare(const detail::BindBatch& bind, const JoinedLoss& loss) {
  return impl_->stepper.verify(bind, loss);
}
void DistributedModel::plan_for(const detail::BindBatch& bind, const Optimizers& optimizers, const JoinedLoss& loss) {
  impl_->stepper.prepare(bind, optimizers, loss);
}
NamedTensors DistributedModel::run(const std::function<NamedTensors()>& code) { return impl_->stepper.run(code); }

double DistributedModel::clip_grad_norm(double max_norm) {
  const CallScope scope;
  Claim claim = impl_->claim_outside_sum(Call::kClipGradNorm);
  agree_after(impl_->mesh.job(), claim, [&] {
    if (!(max_norm >= 0)) throw Error(absl::StrCat("clip_grad_norm was given ", max_norm, ". A norm is 0 or more."));
    claim.arguments = std::bit_cast<uint64_t>(max_norm);
    claim.describe = [=] { return absl::StrCat("max_norm ", max_norm); };
  });
  return impl_->mesh.job().abort_on_error([&] { return impl_->stepper.updater().clip(max_norm); });
}

bool DistributedModel::update(torch::optim::Optimizer& optimizer) {
  const CallScope scope;
  Claim claim = impl_->claim_outside_sum(Call::kUpdate);
  agree_after(impl_->mesh.job(), claim, [&] {
    impl_->store.tensors()->check_not_resized();
    check_fits_layout(impl_->store, optimizer);
    impl_->check_follows_plan(optimizer);
    claim.arguments = digest_of(optimizer);
    claim.arguments_are = "optimizers or learning rates";
  });
  return impl_->mesh.job().abort_on_error([&] { return impl_->stepper.update(optimizer); });
}

int DistributedModel::partition() const { return impl_->mesh.partition(); }
int DistributedModel::replica() const { return impl_->mesh.visible_replica(); }
int DistributedModel::replicas() const { return impl_->mesh.visible_replicas(); }
Slice DistributedModel::replica_slice() const { return {replica(), replicas()}; }

Plan DistributedModel::plan() const {
  const std::optional<proto::Plan>& plan = impl_->store.plan();
  if (!plan) throw Error("there is no plan yet. prepare makes it, or else the first train_step or eval_step.");
  return Plan(*plan);
}

NamedTensors DistributedModel::local_parameters() const {
  NamedTensors local;
  std::set<const c10::TensorImpl*> tensors;
  for (const auto& [tensor, names] : impl_->store.tensors()->parameters()) {
    if (lacks_contents(tensor)) continue;
    local[names.front()] = tensor;
    tensors.insert(tensor.unsafeGetTensorImpl());
  }
  impl_->handed_out.insert(std::move(tensors));
  return local;
}

at::Tensor DistributedModel::gather_replicas(const at::Tensor& rows) {
  const CallScope scope;
  return pipewright::gather_replicas(impl_->mesh, rows);
}

NamedTensors DistributedModel::gather_state() {
  const CallScope scope(*impl_->store.tensors());
  agree(impl_->mesh.job(), impl_->mesh.claim(Call::kGatherState));
  return impl_->mesh.job().abort_on_error([&] { return pipewright::gather_state(impl_->store); });
}

NamedTensors DistributedModel::gather_gradients() {
  const CallScope scope;
  agree(impl_->mesh.job(), impl_->claim_outside_sum(Call::kGatherGradients));
  return impl_->mesh.job().abort_on_error([&] { return pipewright::gather_gradients(impl_->store); });
}

NamedTensors DistributedModel::gather_weights(const std::vector<std::string>& names) {
  const CallScope scope(*impl_->store.tensors());
  return pipewright::gather_weights(impl_->store, impl_->mesh.claim(Call::kGatherWeights), names);
}

NamedTensors DistributedModel::weight_types() const { return pipewright::weight_types(*impl_->store.tensors()); }

std::map<std::string, double> DistributedModel::gradient_norms() {
  const CallScope scope;
  agree(impl_->mesh.job(), impl_->claim_outside_sum(Call::kGradientNorms));
  return impl_->mesh.job().abort_on_error(
      [&] { return pipewright::parameter_norms(impl_->store, /*of_gradients=*/true); });
}

std::map<std::string, double> DistributedModel::parameter_norms() {
  const CallScope scope;
  agree(impl_->mesh.job(), impl_->mesh.claim(Call::kParameterNorms));
  return impl_->mesh.job().abort_on_error(
      [&] { return pipewright::parameter_norms(impl_->store, /*of_gradients=*/false); });
}

LoadReport DistributedModel::load_weights(const std::filesystem::path& safetensors_file_or_folder,
                                          const LoadOptions& options) {
  const CallScope scope(*impl_->store.tensors());
  return pipewright::load_weights(impl_->store, impl_->claim_outside_sum(Call::kLoadWeights),
                                  safetensors_file_or_folder, options);
}

void DistributedModel::save_weights(const std::filesystem::path& safetensors_file) {
  const CallScope scope(*impl_->store.tensors());
  pipewright::save_weights(impl_->store, impl_->claim_outside_sum(Call::kSaveWeights), safetensors_file);
}

void DistributedModel::save_checkpoint(const std::filesystem::path& dir, const Optimizers& optimizers,
                                       const CheckpointOptions& options) {
  const CallScope scope(*impl_->store.tensors());
  await_background_task();
  pipewright::save_checkpoint(impl_->store, impl_->stepper, impl_->claim_outside_sum(Call::kSaveCheckpoint), dir,
                              optimizers, options, impl_->damaged);
}

void DistributedModel::wait_for_checkpoint() {
  const CallScope scope;
  await_background_task();
  agree(impl_->mesh.job(), impl_->mesh.claim(Call::kWaitForCheckpoint));
}

std::optional<Resumed> DistributedModel::resume(const std::filesystem::path& dir, const Optimizers& optimizers) {
  const CallScope scope(*impl_->store.tensors());
  await_background_task();
  return pipewright::resume(impl_->store, impl_->stepper, impl_->claim_outside_sum(Call::kResume), dir, optimizers,
                            impl_->damaged);
}

}  // namespace pipewright

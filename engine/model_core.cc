#include "engine/model_core.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include "engine/launch/background_task.h"
#include "engine/memory/allocator.h"
#include "engine/relocation.h"
#include "engine/same_module.h"
#include "engine/transport/exchange.h"
#include "pipewright/error.h"
#include "proto/config.h"
#include "tracer/deferred.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

std::string describe(const proto::Config& config) {
  return absl::StrCat("the config {",
                      absl::StrReplaceAll(absl::StripAsciiWhitespace(proto::to_string(config)), {{"\n", ", "}}), "}");
}

// A buffer as a transfer can fill it, if it can be filled.
std::optional<at::Tensor> fillable(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return std::nullopt;
  return without_repeats(tensor.detach());
}

}  // namespace

ModelCore ModelCore::create(std::shared_ptr<Job> job, std::shared_ptr<torch::nn::Module> module,
                            const proto::Config& config) {
  std::shared_ptr<ModelTensors> tensors;
  proto::Config resolved;
  Claim claim{.call = Call::kCreateModel, .arguments_are = "configs"};
  agree_after(*job, claim, [&] {
    if (module == nullptr) throw Error("DistributedModel was given a null module.");
    resolved = proto::resolve(config, job->size());
    choose_devices(resolved);
    rules_of(resolved);
    tensors = std::make_shared<ModelTensors>(*module);
    claim.arguments = Digest().add(proto::to_string(resolved)).value();
    claim.describe = [&] { return describe(config); };
  });
  agree_on_module(*job, claim, *tensors);
  return {std::move(job), std::move(module), std::move(tensors), std::move(resolved)};
}

ModelCore::ModelCore(std::shared_ptr<Job> job, std::shared_ptr<torch::nn::Module> module,
                     std::shared_ptr<ModelTensors> tensors, proto::Config resolved)
    : job_(std::move(job)),
      module_(std::move(module)),
      tensors_(std::move(tensors)),
      config_(std::move(resolved)),
      rules_(rules_of(config_)),
      layout_(config_, job_->size()),
      number_(job_->next_model_number()),
      placement_(Placement::unplanned(layout_.partitions(), static_cast<int>(tensors_->parameters().size()))) {
  job_->or_end([&] {
    pipeline_ = &job_->add_pipeline(layout_.pipeline(replica()));
    replicas_ = &job_->group(Job::Purpose::kControl, layout_.ranks_of({partition()}));
    device_.emplace(*job_, config_);
    links_ = &device().group(Job::Purpose::kControl, layout_.pipeline(replica()));
    if (config_.shard_optimizer_state() && layout_.replicas() > 1) {
      shares_.emplace(device().group(Job::Purpose::kGradients, layout_.ranks_of({partition()})), device().get());
    }
    copy_from_rank_zero();
  });
  for (const std::string& warning : proto::warnings(config_)) warn_once(warning, warning);
  for (const auto& [name, fault] : device().faulty_fusions()) {
    std::erase_if(rules_, [&](const NamedRule& rule) { return rule.name == name; });
    warn_once(name, absl::StrCat("the GPU kernel for ", name,
                                 " failed its check, so LibTorch's operators are used instead: ", fault));
  }
}

void ModelCore::copy_from_rank_zero() {
  const uint64_t own_seed = config_.has_seed() ? config_.seed() : at::detail::getDefaultCPUGenerator().current_seed();
  const at::Tensor seed = at::full({1}, static_cast<int64_t>(own_seed), at::kLong);
  std::vector<Shared> shared{{seed, 0}};
  for (const at::Tensor& contents : contents_or_seeds(*tensors_)) {
    if (const auto tensor = fillable(contents)) shared.push_back({*tensor, 0});
  }
  broadcast_all(job_->world(), shared);
  config_.set_seed(static_cast<uint64_t>(seed.item<int64_t>()));
}

Claim ModelCore::claim(Call call) const {
  const std::chrono::duration<double> timeout(config_.timeout_seconds());
  job_->set_timeout(std::chrono::ceil<std::chrono::milliseconds>(timeout));
  // A failure inside `run` would reach one pipeline only.
  return {.call = call,
          .model = number_,
          .replica = replica(),
          .failure = call == Call::kRun ? nullptr : take_background_failure()};
}

void ModelCore::take_up_resizing(Claim& claim, bool has_trained) {
  const std::vector<int> resized = tensors_->resized();
  if (resized.empty()) return;
  if (has_trained || (plan_ && layout_.partitions() > 1)) {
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
  agree(*job_, same);
  job_->or_end([&] { broadcast_all(job_->world(), shared); });
  tensors_->accept_sizes();
}

void ModelCore::adopt(proto::Plan plan, const Optimizers& optimizers) {
  Placement next(plan);
  relocate(*this, next, optimizers, [&](int index) {
    return absl::StrCat("parameter '", tensors_->parameters()[index].name(), "' lives on rank ",
                        layout_.rank_of(next.holders(index).front(), replica()), ", and this is rank ", job_->rank(),
                        ". Use the module inside its own model's train_step, eval_step or run; read parameters "
                        "with local_parameters() or gather_state(), and save them with save_weights().");
  });
  placement_ = std::move(next);
  plan_ = std::move(plan);
  for (const auto& [parameter, names] : tensors_->parameters()) {
    fill_deferred(parameter);
    if (lacks_contents(parameter) || parameter.device() == device().get()) continue;
    replace_contents(parameter, parameter.tensor_data().to(device().get()));
    if (parameter.grad().defined()) parameter.mutable_grad() = parameter.grad().to(device().get());
  }
  for (const auto& [parameter, tensor] : std::exchange(unfilled_, {})) fill_with(parameter, tensor);
  release_free_memory();
}

void ModelCore::fill_with(int parameter, const at::Tensor& tensor) {
  if (!plan_is_final()) {
    unfilled_.emplace(parameter, tensor);
  } else if (placement_.holds(partition(), parameter)) {
    fill_deferred(tensor);
  }
}

std::optional<at::ScalarType> ModelCore::autocast() const {
  if (config_.fp16()) return at::kHalf;
  return config_.bf16() ? std::optional(at::kBFloat16) : std::nullopt;
}

void ModelCore::note_changed_buffer(int buffer) {
  if (layout_.replicas() > 1) differing_buffers_.insert(buffer);
}

void ModelCore::align_buffers() {
  std::vector<Shared> shared;
  for (const int buffer : std::exchange(differing_buffers_, {})) {
    if (const auto tensor = fillable(tensors_->buffers()[buffer].tensor)) shared.push_back({*tensor, 0});
  }
  broadcast_all(*replicas_, shared);
}

void ModelCore::warn_once(const std::string& topic, const std::string& message) {
  if (job_->rank() != 0 || !warned_.insert(topic).second) return;
  TORCH_WARN("Pipewright: ", message);
}

}  // namespace pipewright

#include "engine/device/mesh.h"

#include <ATen/ATen.h>

#include "engine/transport/collectives.h"
#include "launcher/background_task.h"

namespace pipewright {
namespace {

std::chrono::milliseconds timeout_of(const proto::Config& config) {
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(config.timeout_seconds()));
}

}  // namespace

Mesh::Mesh(std::shared_ptr<Job> job, proto::Config resolved)
    : job_(std::move(job)),
      config_(std::move(resolved)),
      layout_(config_, job_->size()),
      model_number_(job_->next_model_number()) {
  job_->abort_on_error([&] {
    pipeline_ = &job_->add_pipeline(layout_.pipeline(replica()));
    replicas_ = &job_->group(Job::Purpose::kControl, layout_.ranks_of({partition()}));
    device_.emplace(*job_, config_);
    job_->set_timeout(timeout_of(config_));
    links_ = &device_->group(Job::Purpose::kControl, layout_.pipeline(replica()));

    const uint64_t own = config_.has_seed() ? config_.seed() : at::detail::getDefaultCPUGenerator().current_seed();
    const at::Tensor seed = at::full({1}, static_cast<int64_t>(own), at::kLong);
    broadcast_all(job_->world(), std::vector<Shared>{{seed, 0}});
    config_.set_seed(static_cast<uint64_t>(seed.item<int64_t>()));
  });
}

Claim Mesh::claim(Call call) const {
  job_->set_timeout(timeout_of(config_));
  // A failure inside `run` would reach one pipeline only.
  return {.call = call,
          .model = model_number_,
          .replica = replica(),
          .failure = call == Call::kRun ? nullptr : take_background_failure()};
}

void Mesh::warn_once(const std::string& topic, const std::string& message) {
  if (job_->rank() != 0 || !warned_.insert(topic).second) return;
  TORCH_WARN("Pipewright: ", message);
}

}  // namespace pipewright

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
      place_(layout_.place_of(job_->rank())),
      model_number_(job_->next_model_number()),
      hides_replicas_(awaits_layout()) {
  connect();
}

void Mesh::lay_out(proto::Config resolved) {
  resolved.set_seed(config_.seed());
  config_ = std::move(resolved);
  layout_ = Layout(config_, job_->size());
  place_ = layout_.place_of(job_->rank());
  connect();
}

void Mesh::connect() {
  const auto along = [&](int Place::* axis) {
    return layout_.ranks_where([&](Place other) {
      other.*axis = place_.*axis;
      return layout_.rank_of(other) == job_->rank();
    });
  };
  const auto is_in_copy = [&](Place other) { return other.replica / layout_.shards() == replica() / layout_.shards(); };
  std::vector<int> sharers = along(&Place::replica);
  std::erase_if(sharers, [&](int rank) { return !is_in_copy(layout_.place_of(rank)); });

  job_->abort_on_error([&] {
    using enum Job::Purpose;
    whole_replica_ = &job_->add_pipeline(layout_.ranks_where([&](Place other) { return other.replica == replica(); }));
    pipeline_ = &job_->group(kControl, along(&Place::partition));
    replicas_ = &job_->group(kControl, along(&Place::replica));
    sharers_ = &job_->group(kControl, sharers);
    model_copy_ = &job_->group(kControl, layout_.ranks_where(is_in_copy));
    device_.emplace(*job_, config_);
    job_->set_timeout(timeout_of(config_));
    links_ = &device_->group(kControl, along(&Place::partition));
    tensor_ranks_ = &device_->group(kGradients, along(&Place::tensor_rank));
    shards_ = &device_->group(kGradients, sharers);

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
  TORCH_WARN("Pipewright: ", detail::in_program_names(message));
}

}  // namespace pipewright

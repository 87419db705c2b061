#include "pipewright/world.h"

#include <ATen/Parallel.h>

#include <cstdlib>
#include <fstream>

#include "engine/device/accelerator.h"
#include "engine/device/gpu_choice.h"
#include "engine/memory/allocator.h"
#include "engine/step/call_scope.h"
#include "engine/transport/agreement.h"
#include "engine/transport/collectives.h"
#include "launcher/cores.h"
#include "launcher/environment.h"
#include "launcher/membership.h"

namespace pipewright {
namespace {

// LibTorch gives every process a thread for each core, and threads that outnumber cores spend their time spinning.
void share_cores(Job& job) {
  // Containers on one host have names of their own, but the same cores and the same boot id.
  std::string host = host_name();
  std::ifstream("/proc/sys/kernel/random/boot_id") >> host;
  const std::string own = allowed_cores();
  const std::vector<std::string> hosts = all_gather(job.world(), host);
  std::vector<std::string> neighbours;
  for (int rank = 0; std::string& cores : all_gather(job.world(), own)) {
    if (hosts[rank++] == host) neighbours.push_back(std::move(cores));
  }
  if (neighbours.size() > 1 && std::getenv("OMP_NUM_THREADS") == nullptr)
    at::set_num_threads(share_of_threads(at::get_num_threads(), own, neighbours));
}

// Otherwise all that a script moves to the GPU, on any rank, would land on the first one.
void select_gpu(Job& job) {
  if (const std::optional<int> index = choose_gpu(job)) Accelerator::get()->select(*index);
}

std::shared_ptr<Job> start_job() {
  Membership::report_uncaught_exceptions();
  const std::optional<RankEnvironment> environment = read_rank_environment();
  install_allocator();
  if (!environment) mention_inherited_tasks();
  auto job = std::make_shared<Job>(environment);
  if (job->size() > 1) {
    job->abort_on_error([&] {
      share_cores(*job);
      select_gpu(*job);
    });
  }
  return job;
}

}  // namespace

World::World(std::shared_ptr<Job> job) : job_(std::move(job)) {}

World World::join() {
  static const std::shared_ptr<Job> job = start_job();
  return World(job);
}

std::shared_ptr<Job> job_of(const World& world) { return world.job_; }

int World::rank() const { return job_->rank(); }
int World::local_rank() const { return job_->local_rank(); }
int World::size() const { return job_->size(); }

void World::barrier() const {
  const CallScope scope;
  agree(*job_, {Call::kBarrier});
}

std::vector<std::string> World::all_gather(std::string_view mine) const {
  const CallScope scope;
  agree(*job_, {Call::kAllGather});
  return job_->abort_on_error([&] { return pipewright::all_gather(job_->world(), mine); });
}

}  // namespace pipewright

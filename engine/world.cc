#include "pipewright/world.h"

#include <ATen/Parallel.h>
#include <sched.h>

#include <algorithm>
#include <cstdlib>

#include "engine/call_scope.h"
#include "engine/launch/environment.h"
#include "engine/launch/membership.h"
#include "engine/memory/allocator.h"
#include "engine/transport/agreement.h"
#include "engine/transport/exchange.h"

namespace pipewright {
namespace {

// LibTorch gives every process a thread for each core, and threads that outnumber cores spend their time spinning.
void share_cores(int local_ranks) {
  if (local_ranks == 1 || std::getenv("OMP_NUM_THREADS") != nullptr) return;
  int cores = at::get_num_threads();
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof(allowed), &allowed) == 0)
    cores = std::min(cores, CPU_COUNT(&allowed));
  at::set_num_threads(std::max(1, cores / local_ranks));
}

std::shared_ptr<Job> start_job() {
  Membership::report_uncaught_exceptions();
  const std::optional<RankEnvironment> environment = read_rank_environment();
  install_allocator();
  environment ? share_cores(environment->local_size) : mention_inherited_tasks();
  return std::make_shared<Job>(environment);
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
  return job_->or_end([&] { return pipewright::all_gather(job_->world(), mine); });
}

}  // namespace pipewright

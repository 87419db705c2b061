#include "engine/transport/job.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <csignal>
#include <numeric>

#include "engine/transport/collectives.h"
#include "engine/transport/gloo_group.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

// Writing to a peer that has died raises SIGPIPE, which would end this rank before it could say why.
void survive_broken_pipes() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  // Unlike SIG_IGN, a handler is not passed on to the programs that this one starts.
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

}  // namespace

Job::Job(const std::optional<RankEnvironment>& environment) {
  if (environment) {
    rank_ = environment->rank;
    local_rank_ = environment->local_rank;
    size_ = environment->size;
  }
  if (environment && (size_ > 1 || environment->launcher == Launcher::kPipewright)) {
    survive_broken_pipes();
    membership_.emplace(*environment, [this] { close_connections(); });
    membership_->store()->setTimeout(timeout_);
  }
  abort_on_error([&] {
    world_ = &world(Purpose::kControl);
    if (size_ > 1) find_machines(environment.value());
  });
}

// Not every launcher says how many ranks a machine has, and none says it of the others. So the ranks compare what they
// know of theirs.
void Job::find_machines(const RankEnvironment& environment) {
  const std::string own =
      absl::StrCat(host_name(), " ", membership_->address(), " ", environment.local_size.value_or(0));
  std::map<std::string, int> numbers;
  machines_.clear();
  for (const std::string& machine : all_gather(world(), own))
    machines_.push_back(numbers.try_emplace(machine, numbers.size()).first->second);
}

int Job::most_ranks_on_a_machine() const {
  std::vector<int> counts(size_);
  for (const int machine : machines_) ++counts[machine];
  return std::ranges::max(counts);
}

Group& Job::world(Purpose purpose) {
  std::vector<int> everyone(size_);
  std::iota(everyone.begin(), everyone.end(), 0);
  return group(purpose, everyone);
}

Group& Job::group(Purpose purpose, const std::vector<int>& ranks) {
  return group(purpose, ranks, "gloo", make_gloo_group);
}

Group& Job::group(Purpose purpose, const std::vector<int>& ranks, std::string_view back_end, MakeGroup make) {
  std::string key = absl::StrCat(back_end, "/", static_cast<int>(purpose), "/", absl::StrJoin(ranks, ","));
  if (const auto found = groups_.find(key); found != groups_.end()) return *found->second;

  const auto index = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
  auto group = ranks.size() == 1 ? make_group_of_one() : make(membership_.value(), key, ranks, index, timeout_);
  const std::scoped_lock lock(closing_);
  if (closed_) group->abort();
  return *groups_.emplace(std::move(key), std::move(group)).first->second;
}

Group& Job::add_pipeline(const std::vector<int>& ranks) {
  Group& pipeline = group(Purpose::kControl, ranks);
  const bool new_group = &pipeline != world_ && std::ranges::find(pipelines_, &pipeline) == pipelines_.end();
  if (new_group && pipeline.size() > 1) pipelines_.push_back(&pipeline);
  return pipeline;
}

void Job::set_timeout(std::chrono::milliseconds timeout) {
  if (std::exchange(timeout_, timeout) == timeout) return;
  if (membership_) membership_->store()->setTimeout(timeout);
  for (const auto& [key, group] : groups_) group->set_timeout(timeout);
}

void Job::close_connections() {
  const std::scoped_lock lock(closing_);
  if (std::exchange(closed_, true)) return;
  for (const auto& [key, group] : groups_) group->abort();
}

void Job::throw_if_ended() {
  if (membership_ && membership_->has_failed()) end(std::make_exception_ptr(Error("the job has failed.")));
}

void Job::end(const std::exception_ptr& cause) {
  Failure first;
  try {
    std::rethrow_exception(cause);
  } catch (const LinkError& error) {
    first = membership_.value().lose_link(error.what(), error.timed_out());
  } catch (const Blame&) {
    if (size_ == 1) throw;
    first = membership_.value().fail(cause);
  } catch (...) {
    // A job of one rank has no connections whose messages could be out of step.
    if (size_ == 1) throw Blame(rank_, message_of(cause));
    first = membership_.value().fail(cause);
  }
  close_connections();
  throw Blame(first.rank(), first.message());
}

}  // namespace pipewright

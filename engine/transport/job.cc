#include "engine/transport/job.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <algorithm>
#include <csignal>
#include <numeric>

#include "engine/transport/gloo_group.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

// Names its rank already.
class Ended : public Error {
 public:
  using Error::Error;
};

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
    local_size_ = environment->local_size;
  }
  if (environment && size_ > 1) {
    survive_broken_pipes();
    c10d::TCPStoreOptions options;
    options.port = environment->store_port;
    options.timeout = timeout_;
    options.waitWorkers = false;
    try {
      store_ = c10::make_intrusive<c10d::TCPStore>(environment->store_host, options);
    } catch (const std::exception&) {
      throw Error(absl::StrCat("rank ", rank_, ": cannot reach its launcher at ", environment->store_host, ":",
                               options.port, ": ", message_of(std::current_exception())));
    }
  }
  std::vector<int> everyone(size_);
  std::iota(everyone.begin(), everyone.end(), 0);
  world_ = or_end([&] { return &group(Purpose::kControl, everyone); });
}

Group& Job::group(Purpose purpose, const std::vector<int>& ranks) {
  std::pair key(purpose, ranks);
  if (const auto found = groups_.find(key); found != groups_.end()) return *found->second;

  const std::string prefix = absl::StrCat("group/", static_cast<int>(purpose), "/", absl::StrJoin(ranks, ","));
  const auto index = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
  auto group = make_gloo_group(c10::make_intrusive<c10d::PrefixStore>(prefix, store_), ranks, index, timeout_);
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
  for (const auto& [key, group] : groups_) group->set_timeout(timeout);
}

void Job::throw_if_ended() const {
  if (first_cause_) throw Error(*first_cause_);
}

void Job::end(const std::exception_ptr& cause) {
  throw_if_ended();
  try {
    std::rethrow_exception(cause);
  } catch (const Ended&) {
    throw;
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
  std::string message = absl::StrCat("rank ", rank_, ": ", message_of(cause));
  // Alone, there are no connections whose messages could be out of step.
  if (size_ == 1) throw Ended(message);
  try {
    message = store_->compareSet("failure", std::string(), message);
  } catch (const std::exception&) {
    message += " The launcher is gone too.";
  }
  for (const auto& [key, group] : groups_) group->abort();
  first_cause_ = message;
  throw Error(message);
}

std::string message_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "something other than a std::exception was thrown";
  }
}

}  // namespace pipewright

// A Job is this process's part in a job: its rank, its connections, and how they end.
#pragma once

#include <absl/functional/function_ref.h>

#include <chrono>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/transport/group.h"
#include "launcher/membership.h"

namespace pipewright {

class Job {
 public:
  // Groups with different purposes do not share connections, so their traffic needs no common order.
  enum class Purpose : uint8_t { kControl, kGradients, kCheckpoints };

  // Without an environment, the job has one rank.
  explicit Job(const std::optional<RankEnvironment>& environment);

  int rank() const { return rank_; }
  int local_rank() const { return local_rank_; }
  int size() const { return size_; }
  // Returns the number of each rank's machine. Machines may have any numbers of ranks, in any order.
  const std::vector<int>& machines() const { return machines_; }
  int most_ranks_on_a_machine() const;

  Group& world() { return *world_; }
  // Returns the group of all ranks for that purpose. The first such call connects them.
  Group& world(Purpose purpose);
  // The first call for a purpose and a set of ranks connects them, so all of them make it together.
  Group& group(Purpose purpose, const std::vector<int>& ranks);
  // Does the same with a back end other than Gloo. `make` takes the arguments of make_gloo_group.
  using MakeGroup = absl::FunctionRef<std::unique_ptr<Group>(Membership&, const std::string&, const std::vector<int>&,
                                                             int, std::chrono::milliseconds)>;
  Group& group(Purpose purpose, const std::vector<int>& ranks, std::string_view back_end, MakeGroup make);
  // Returns the control group of a pipeline, which from now on takes part in every agreement.
  Group& add_pipeline(const std::vector<int>& ranks);
  const std::vector<Group*>& pipelines() const { return pipelines_; }

  // The timeout holds for every group, and for the store through which their members find each other.
  void set_timeout(std::chrono::milliseconds timeout);
  int next_model_number() { return models_++; }

  // Runs `work`, during which other ranks wait for this one's tensors. If it throws there is no way to go on: the cause
  // is published through the job store, the connections are closed, and every rank throws an Error with the first
  // cause.
  template <class Work>
  decltype(auto) abort_on_error(Work&& work) {
    throw_if_ended();
    try {
      return std::forward<Work>(work)();
    } catch (...) {
      end(std::current_exception());
    }
  }

 private:
  void find_machines(const RankEnvironment& environment);
  void throw_if_ended();
  void close_connections();
  [[noreturn]] void end(const std::exception_ptr& cause);

  int rank_ = 0;
  int local_rank_ = 0;
  int size_ = 1;
  std::vector<int> machines_{0};
  int models_ = 0;
  std::chrono::milliseconds timeout_ = std::chrono::minutes(10);
  std::mutex closing_;  // It is held while `groups_` grows or is closed.
  bool closed_ = false;
  std::map<std::string, std::unique_ptr<Group>> groups_;
  Group* world_ = nullptr;
  std::vector<Group*> pipelines_;
  std::optional<Membership> membership_;  // It comes last, since its thread uses the other members.
};

}  // namespace pipewright

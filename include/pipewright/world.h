#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace pipewright {

class Job;

// A World is a shared handle on the processes of one job. Several models may use it, at once or in turn, from one
// thread.
class World {
 public:
  // Returns a world of one rank unless a launcher started this process. Every call gives the same world. Unless
  // OMP_NUM_THREADS is set, the first call also limits LibTorch's threads to this rank's share of the machine's cores.
  // In a launched job, an exception that nothing catches is from then on reported as this rank's failure.
  // In a job of several ranks, this rank's GPU becomes the current device.
  static World join();

  int rank() const;
  int local_rank() const;
  int size() const;

  // Both are collective: every rank calls them, in the same order.
  void barrier() const;
  std::vector<std::string> all_gather(std::string_view mine) const;

 private:
  friend std::shared_ptr<Job> job_of(const World& world);
  explicit World(std::shared_ptr<Job> job);

  std::shared_ptr<Job> job_;
};

}  // namespace pipewright

// A workload describes what there is to schedule in one step.
#pragma once

#include <absl/container/inlined_vector.h>

#include <cstdint>
#include <span>
#include <vector>

#include "scheduler/schedule.h"

namespace pipewright {

// A footprint gives the bytes that one microbatch holds on one stage, through its life:
//
//   forward ── kept ──┬── backward
//                     └── backward_input ── weight_kept ── backward_weight
//
// For an action, that is the most at any moment while it runs.
struct Footprint {
  int64_t forward = 0;
  int64_t kept = 0;
  int64_t backward = 0;
  int64_t backward_input = 0;
  int64_t weight_kept = 0;
  int64_t backward_weight = 0;

  // Returns the share of a live microbatch's bytes that stays while only its weight gradients remain to be computed.
  double weight_share() const { return weight_kept < kept ? static_cast<double>(weight_kept) / kept : 1; }
};

class Workload {
 public:
  struct Stage {
    int rank = 0;
    // The times are expected seconds, for one microbatch.
    double forward = 0;
    double backward_input = 0;
    double backward_weight = 0;
    Footprint bytes;
  };
  // A message is one direction of a link. It delays the action that needs it, and occupies neither rank.
  struct Message {
    double seconds = 0;
    int64_t bytes = 0;
  };
  struct Transfer {
    Link link;
    Message values;
    Message gradients;
  };
  // A peer gives the other end of a link, and what travels from or to it.
  struct Peer : Message {
    int stage;
  };

  // The links may come in any order, each once.
  Workload(int ranks, std::vector<Stage> stages, std::vector<Transfer> transfers, int microbatches);

  int ranks() const { return static_cast<int>(stages_of_.size()); }
  int stages() const { return static_cast<int>(stages_.size()); }
  int microbatches() const { return microbatches_; }
  const Stage& stage(int index) const { return stages_[index]; }
  int rank_of(int stage) const { return stages_[stage].rank; }
  std::span<const int> stages_of(int rank) const { return stages_of_[rank]; }
  std::span<const Transfer> transfers() const { return transfers_; }

  // Returns the expected time of a computation.
  double seconds(const Action& action) const;
  // Returns what the action adds to the live microbatches of its stage.
  double change_in_live(const Action& action) const;
  // These return the stages that send to `stage` in one direction, and those that it sends to, nearest first.
  std::span<const Peer> producers(int stage, Direction direction) const { return producers_[lane(stage, direction)]; }
  std::span<const Peer> consumers(int stage, Direction direction) const { return consumers_[lane(stage, direction)]; }

  // These return indices for tables by stage and direction, and by microbatch too.
  static size_t lane(int stage, Direction direction) { return 2 * stage + static_cast<size_t>(direction); }
  size_t cell(int stage, Direction direction, int microbatch) const {
    return lane(stage, direction) * microbatches_ + microbatch;
  }
  size_t cells() const { return cell(stages(), Direction::kForward, 0); }

 private:
  int microbatches_;
  std::vector<Stage> stages_;
  std::vector<Transfer> transfers_;
  std::vector<absl::InlinedVector<int, 4>> stages_of_;
  std::vector<absl::InlinedVector<Peer, 2>> producers_;
  std::vector<absl::InlinedVector<Peer, 2>> consumers_;
};

}  // namespace pipewright

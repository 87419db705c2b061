// The list scheduler orders the computations of a step by playing it through: whenever a rank is free, a policy picks
// its next action.
//
// A stage takes its microbatches in order, and holds at most its quota of them between forward and backward. The
// quotas of a rank fit in its room, so the oldest microbatch can always go on, whatever the links and the costs are.
// The cost is O(microbatches * (stages * (virtual stages + log ranks) + links)).
#pragma once

#include <vector>

#include "scheduler/schedule.h"
#include "scheduler/workload.h"

namespace pipewright {

struct Policy {
  enum class Backward : uint8_t { kNone, kWhole, kSplit };
  // The preference says which of the actions that could start goes first.
  enum class Preference : uint8_t { kBackward, kForward, kInTurn };

  std::vector<int> quotas;  // The vector is indexed by stage. Each quota is at least 1.
  Backward backward = Backward::kWhole;
  // If set, a stage's backward waits until its quota is used up. No quota may then exceed that of a stage which feeds
  // it. With every microbatch as the quota that is GPipe; with one more than the next stage's, it is 1F1B:
  //
  //   stage 0   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
  //   stage 1      F0 F1 .. B0 F2 B1 F3 B2 .. B3
  //   stage 2         F0 B0 F1 B1 F2 B2 F3 B3
  bool strict = false;
  Preference preference = Preference::kBackward;

  // The rest is for a split backward. A rank has room for this many live microbatches for each of its stages (see
  // Footprint::weight_share). Weight gradients run when a forward needs that room, and in gaps.
  int room = 0;
  // A gap that is known to be shorter than this share of a weight gradient's time is left empty.
  double shortest_gap = 0;
  // If set, a microbatch takes all its room until its weight gradients are done. With more room, forwards can crowd out
  // weight gradients that would have fitted in a gap, so less is sometimes faster.
  bool frees_late = false;
};

// Returns the actions by start time. Each comes after all that it needs, even where costs are zero. The result is the
// same in every process.
std::vector<TimedAction> play(const Workload& workload, const Policy& policy);

}  // namespace pipewright

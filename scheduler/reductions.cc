#include "scheduler/reductions.h"

#include <algorithm>

namespace pipewright {

std::vector<Action> add_reductions(std::span<const Action> actions, int buckets, BucketsOf buckets_of) {
  // These count the actions that must come first: for any reduction, and for that of each bucket.
  size_t messages_end = 0;
  std::vector<size_t> backwards_end(buckets);
  for (size_t end = 1; end <= actions.size(); ++end) {
    const Action& action = actions[end - 1];
    if (action.is_send() || action.is_receive() || action.kind == Action::Kind::kLoss) messages_end = end;
    if (!action.ends_backward()) continue;
    for (const int bucket : buckets_of(action.stage, action.microbatch)) backwards_end[bucket] = end;
  }

  std::vector<Action> result;
  size_t next = 0;
  for (int bucket = 0; bucket < buckets; ++bucket) {
    while (next < std::max(messages_end, backwards_end[bucket])) result.push_back(actions[next++]);
    result.push_back(Action::reduce(bucket));
  }
  std::ranges::copy(actions.subspan(next), std::back_inserter(result));
  return result;
}

}  // namespace pipewright

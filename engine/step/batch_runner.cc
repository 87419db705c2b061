#include "engine/step/batch_runner.h"

#include <set>

#include "engine/transport/collectives.h"
#include "partitioner/expectations.h"
#include "proto/step.pb.h"
#include "scheduler/reductions.h"

namespace pipewright {
namespace {

// Replicas that shard the weights run one schedule, which has the microbatches and the links of any of them.
struct Extent {
  int microbatches;
  std::vector<Link> links;
  bool are_in_step = true;  // All run the same graphs, and start their backwards from the same values.
};

uint64_t digest_of(const ReadyBatch& batch, const Backward* backward) {
  Digest digest;
  for (const Microbatch& microbatch : batch.microbatches)
    digest.add(microbatch.graph->structure.value()).add(microbatch.graph->nodes.size());
  for (const std::vector<at::Tensor>& seeds : backward != nullptr ? backward->seeds : Seeds()) {
    for (const at::Tensor& seed : seeds) digest.add(seed.defined());
  }
  return digest.value();
}

Extent agree_on_extent(Group& sharers, const ReadyBatch& batch, const Backward* backward) {
  Extent extent{static_cast<int>(batch.microbatches.size()), links_of(batch.microbatches)};
  if (sharers.size() == 1) return extent;
  // Seeds that come after the forwards cannot be compared.
  extent.are_in_step = backward == nullptr || !backward->seeds_after_forwards;
  proto::BatchExtent own;
  own.set_microbatches(extent.microbatches);
  own.set_digest(digest_of(batch, backward));
  for (const auto [from, to] : extent.links) {
    own.add_link_ends(from);
    own.add_link_ends(to);
  }
  std::set<Link> links;
  for (const std::string& text : all_gather(sharers, own.SerializeAsString())) {
    proto::BatchExtent other;
    ABSL_CHECK(other.ParseFromString(text));
    extent.microbatches = std::max(extent.microbatches, other.microbatches());
    extent.are_in_step &= other.digest() == own.digest();
    for (int i = 0; i < other.link_ends_size(); i += 2) links.insert({other.link_ends(i), other.link_ends(i + 1)});
  }
  extent.links.assign(links.begin(), links.end());
  return extent;
}

}  // namespace

BatchResults BatchRunner::run(const ReadyBatch& batch, const Backward* backward, const OnComputed& on_computed) {
  const Mesh& mesh = store_.mesh();
  const Extent extent = agree_on_extent(mesh.sharers(), batch, backward);
  std::vector<Action> actions = schedule_for(extent.links, extent.microbatches, backward != nullptr);
  if (backward != nullptr && backward->seeds_after_forwards) actions = pause_for_loss(std::move(actions));
  if (backward != nullptr && backward->reduces && backward->gradients.count() > 0) {
    actions = add_reductions(actions, backward->gradients.count(), [&](int stage, int microbatch) {
      // Any backward of another replica may add to a shard, so the first bucket waits for all, and the rest follow it.
      if (mesh.layout().shards() > 1) return std::vector{0};
      std::vector<int> buckets;
      for (const int parameter : batch.microbatches[microbatch].executable->stages[stage].trained)
        buckets.push_back(backward->gradients.bucket_of(parameter));
      return buckets;
    });
  }
  BatchResults results{{}, std::vector<NamedTensors>(batch.microbatches.size()), batch.states};
  execute(store_.pipeline_rank(), mesh.job(), actions, batch.microbatches, backward, results, on_computed,
          extent.are_in_step);
  return results;
}

const std::vector<Action>& BatchRunner::schedule_for(const std::vector<Link>& links, int microbatches,
                                                     bool has_backward) {
  const std::tuple key(links, microbatches, has_backward);
  if (const std::vector<Action>* cached = schedules_.find(key)) return *cached;
  Schedule schedule = make_schedule(store_.plan().value(), links, microbatches, has_backward);
  std::vector<Action>& own = schedule.ranks[store_.mesh().partition()];
  const size_t actions = own.size();
  return schedules_.insert(key, std::move(own), actions);
}

}  // namespace pipewright

#include "partitioner/fabric.h"

#include <absl/container/flat_hash_set.h>

#include <cmath>

#include "partitioner/prices.h"

namespace pipewright {

// Each rank both sends and receives.
RingTransfer Ring::pass(double bytes) const {
  if (ranks == 1 || bytes == 0) return {};
  const double seconds = (ranks - 1) * (link.latency_seconds() + bytes / ranks / link.bytes_per_second());
  const double busy = 2 * link.busy_share() * seconds;
  return {std::max(seconds, busy), busy};
}

Fabric::Fabric(const proto::Trace& trace, const proto::Config& resolved, const Cluster& cluster)
    : cluster_(cluster),
      layout_(resolved, cluster.ranks),
      within_machine_(trace.has_within_machine() ? trace.within_machine() : hardware_of(trace).within_machine()),
      between_machines_(trace.has_between_machines()                ? trace.between_machines()
                        : hardware_of(trace).has_between_machines() ? hardware_of(trace).between_machines()
                                                                    : within_machine_),
      links_per_machine_(std::max(hardware_of(trace).links_per_machine(), 1)) {}

const proto::Hardware::Link& Fabric::link_between(int first, int second) const {
  for (int replica = 0; replica < layout_.replicas(); ++replica) {
    if (machine_of({first, replica}) != machine_of({second, replica})) return between_machines_;
  }
  return within_machine_;
}

Ring Fabric::tensor_ranks() const {
  std::vector<Place> places(layout_.tensor_ranks());
  for (int index = 0; Place& place : places) place.tensor_rank = index++;
  return ring_of(places);
}

Ring Fabric::sharers() const {
  std::vector<Place> places(layout_.shards());
  for (int index = 0; Place& place : places) place.replica = index++;
  return ring_of(places);
}

Ring Fabric::copies(std::span<const int> partitions) const {
  std::vector<Place> places;
  for (const int partition : partitions) {
    for (int replica = 0; replica < layout_.replicas(); replica += layout_.shards())
      places.push_back({partition, replica});
  }
  return ring_of(places);
}

int Fabric::machine_of(Place place) const {
  return cluster_.machines.empty() ? 0 : cluster_.machines[layout_.rank_of(place)];
}

// A ring leaves each machine once. Several members on a machine run as many rings side by side, each over its own link.
Ring Fabric::ring_of(std::span<const Place> places) const {
  absl::flat_hash_set<int> machines;
  for (const Place place : places) machines.insert(machine_of(place));
  Ring ring{static_cast<int>(places.size()), within_machine_};
  if (machines.size() == 1) return ring;
  const double members = static_cast<double>(places.size()) / static_cast<double>(machines.size());
  ring.link = between_machines_;
  ring.link.set_latency_seconds(
      std::lerp(within_machine_.latency_seconds(), between_machines_.latency_seconds(), 1 / members));
  ring.link.set_bytes_per_second(
      std::min(std::max(within_machine_.bytes_per_second(), between_machines_.bytes_per_second()),
               std::min<double>(members, links_per_machine_) * between_machines_.bytes_per_second()));
  return ring;
}

}  // namespace pipewright

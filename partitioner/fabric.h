// A fabric is the links among the ranks of one layout. It prices messages, and collectives as rings.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "partitioner/cluster.h"
#include "partitioner/layout.h"
#include "proto/trace.pb.h"

namespace pipewright {

// A transfer takes `seconds`, and a rank cannot compute for `busy_seconds` of those.
struct RingTransfer {
  double seconds = 0;
  double busy_seconds = 0;

  // Returns how much longer some computing takes if the transfer runs beside it.
  double delay(double computing) const { return std::max(busy_seconds, seconds - computing); }
};

struct Ring {
  int ranks = 1;
  proto::Hardware::Link link;

  // This is an all-gather or a reduce-scatter of a tensor of that size. An all-reduce is one of each.
  RingTransfer pass(double bytes) const;
};

// A Fabric refers to the cluster, which must outlive it.
class Fabric {
 public:
  Fabric(const proto::Trace& trace, const proto::Config& resolved, const Cluster& cluster);

  const Layout& layout() const { return layout_; }

  // Returns the slowest link that any replica has between these two partitions.
  const proto::Hardware::Link& link_between(int first, int second) const;

  Ring tensor_ranks() const;
  Ring sharers() const;
  // These ranks hold the same part of a parameter that all of these partitions have.
  Ring copies(std::span<const int> partitions) const;

 private:
  int machine_of(Place place) const;
  Ring ring_of(std::span<const Place> places) const;

  const Cluster& cluster_;
  Layout layout_;
  proto::Hardware::Link within_machine_;
  proto::Hardware::Link between_machines_;
  int links_per_machine_;
};

}  // namespace pipewright

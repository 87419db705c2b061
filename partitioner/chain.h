// A trace as a row of pieces, which stages take whole and in order.
//
// There is one piece for each anchor: an operator that uses a parameter. With cuts that are contiguous in the row,
// Placement::assign puts an operator with the last anchor among itself and its ancestors, so that is its piece. One
// with no such anchor is in the first.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "partitioner/pins.h"
#include "proto/trace.pb.h"
#include "scheduler/workload.h"

namespace pipewright {

// What some operators cost for one microbatch.
struct Work {
  double forward = 0;
  double backward_input = 0;
  double backward_weight = 0;
  Footprint bytes;
  int64_t bytes_without_gradients = 0;  // the most during a forward that keeps nothing

  double seconds() const { return forward + backward_input + backward_weight; }
  void append(const Work& later);
};

// What some parameters cost a rank that has a copy.
struct Holding {
  int64_t parameters = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
  double update_seconds = 0;

  int64_t bytes() const { return parameters + gradients + optimizer; }
  Holding& operator+=(const Holding& other);
};

struct Chain {
  struct Piece {
    Work work;
    Holding holding;         // of the parameters that no other piece uses
    std::optional<int> pin;  // a partition
  };
  // A value that a later piece reads. Those of one value stand together, by rising `to`.
  struct Edge {
    int value;
    int from;
    int to;
    int64_t bytes;
    bool has_gradient;
  };
  struct SharedParameter {
    Holding holding;
    std::vector<int> pieces;  // rising
  };

  // `order` lists the anchors, each after its ancestors. Without `training` there is no backward and no update.
  // The optimizer's state and work are split into `shards`.
  Chain(const proto::Trace& trace, std::vector<int> order, const Pins& pins, int partitions, bool training,
        int shards = 1);

  int size() const { return static_cast<int>(pieces.size()); }

  std::vector<int> anchors;
  std::vector<Piece> pieces;  // at least one
  std::vector<Edge> edges;
  std::vector<SharedParameter> shared;
  // By parameter: the first piece to use it. One without a use joins the nearest in the order of registration that has
  // one, unless it is pinned; then it has no piece, and counts in `pinned_unused`, by partition.
  std::vector<std::optional<int>> homes;
  std::vector<Holding> pinned_unused;
};

}  // namespace pipewright

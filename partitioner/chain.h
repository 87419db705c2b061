// A chain presents a trace as a row of pieces, which stages take whole and in order.
//
// There is one piece for each anchor: an operator that uses a parameter. With cuts that are contiguous in the row,
// Placement::assign puts an operator with the last anchor among itself and its ancestors, so that is its piece. An
// operator with no such anchor is in the first piece.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "partitioner/pins.h"
#include "partitioner/placement.h"
#include "proto/trace.pb.h"
#include "scheduler/workload.h"

namespace pipewright {

// Work is the time and memory that some operators cost for one microbatch.
struct Work {
  double forward = 0;
  double backward_input = 0;
  double backward_weight = 0;
  Footprint bytes;
  int64_t bytes_without_gradients = 0;  // This is the peak during a forward that keeps nothing.

  double seconds() const { return forward + backward_input + backward_weight; }
  void append(const Work& later);
};

// A Holding is what some parameters cost a rank that has a copy of them.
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
    Holding holding;         // It covers the parameters that no other piece uses.
    std::optional<int> pin;  // A pinned piece must be on this partition.
    Work keeping_products;
    Work keeping_region_inputs;

    const Work& work_under(Keeps keeps) const {
      return keeps == Keeps::kProducts       ? keeping_products
             : keeps == Keeps::kRegionInputs ? keeping_region_inputs
                                             : work;
    }
  };
  // An edge is a value that a later piece reads. The edges of one value are adjacent, and sorted by `to`.
  struct Edge {
    int value;
    int from;
    int to;
    int64_t bytes;
    bool has_gradient;
  };
  struct SharedParameter {
    Holding holding;
    std::vector<int> pieces;  // These pieces use the parameter. They are in rising order.
  };

  // `order` lists the anchors, each after its ancestors. Without `training` there is no backward and no update.
  Chain(const proto::Trace& trace, std::vector<int> order, const Pins& pins, int partitions, bool training);

  int size() const { return static_cast<int>(pieces.size()); }

  // These are the choices of what a stage keeps, in the order of their cost. Some traces know nothing of regions.
  std::vector<Keeps> choices;
  std::vector<int> anchors;
  std::vector<Piece> pieces;  // There is at least one piece.
  std::vector<Edge> edges;
  std::vector<SharedParameter> shared;
  // `homes` gives, for each parameter, the first piece that uses it. An unused parameter joins the used one that is
  // nearest in the order of registration, unless it is pinned. Then it has no piece and counts in `pinned_unused`,
  // which is indexed by partition.
  std::vector<std::optional<int>> homes;
  std::vector<Holding> pinned_unused;
};

}  // namespace pipewright

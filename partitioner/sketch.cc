#include "partitioner/sketch.h"

#include <algorithm>
#include <cmath>

#include "partitioner/chain.h"
#include "partitioner/dataflow.h"
#include "partitioner/fabric.h"
#include "partitioner/rank_share.h"

namespace pipewright {
namespace {

using proto::Config;

double number(int64_t count) { return static_cast<double>(count); }

// This is what the busiest and fullest rank needs under one choice of what its stages keep.
struct Need {
  double seconds;
  double bytes;
  double optimizer_bytes;
  double activation_bytes;
};

Need need_under(Keeps keeps, const proto::Trace& own, const Chain& chain, const Config& resolved, const Ring& copies) {
  const double partitions = resolved.partitions();
  const double microbatches = resolved.microbatches();
  Work work;
  Holding holding;
  Holding shared;
  double longest_piece = 0;
  int64_t largest_piece = 0;
  for (const Chain::Piece& piece : chain.pieces) {
    work.append(piece.work_under(keeps));
    holding += piece.holding;
    longest_piece = std::max(longest_piece, piece.work_under(keeps).seconds());
    largest_piece = std::max(largest_piece, piece.holding.bytes());
  }
  for (const Chain::SharedParameter& parameter : chain.shared) shared += parameter.holding;
  // A parameter that is used twice is likely to be on two partitions.
  for (int copy = 0; copy < std::min(resolved.partitions(), 2); ++copy) holding += shared;

  // Either the busiest rank sets the pace once the first forward reaches it, or one microbatch's way there and back.
  const double each = std::max(work.seconds() / partitions, longest_piece);
  const double filling = work.forward * (partitions - 1) / partitions / 2;
  const double pipeline =
      std::max(microbatches * each + filling, work.forward + work.backward_input + (microbatches - 1) * each / 2);
  const double first_pass = own.forwards_first() ? microbatches * work.forward / partitions : 0;
  const RingTransfer half = copies.pass(number(holding.gradients) / partitions);
  const double reduce = RingTransfer{2 * half.seconds, 2 * half.busy_seconds}.delay(each / 3);

  const double state = std::max(number(holding.bytes()) / partitions, number(largest_piece));
  const double kept = number(work.bytes.kept) * std::min(microbatches, partitions) / partitions;
  const double scratch = number(std::max(work.bytes.forward, work.bytes.backward) - work.bytes.kept);
  const double known = number(own.buffer_bytes() + own.loss_bytes()) + microbatches * number(own.known_bytes());
  return {microbatches * own.record_seconds() + first_pass + pipeline + reduce + holding.update_seconds / partitions,
          state + kept + scratch + known, number(holding.optimizer) / partitions, kept};
}

}  // namespace

Sketch sketch(const proto::Trace& trace, const Config& resolved, const Cluster& cluster) {
  const proto::Trace own = share_of_rank(trace, resolved, cluster);
  const Chain chain(own, anchors_of(own), Pins(own, resolved), resolved.partitions(), cluster.training);
  const Ring copies = Fabric(own, resolved, cluster).copies({{0}});
  const auto limit = static_cast<double>(cluster.memory_limit(resolved));

  std::vector choices{Keeps::kAll, Keeps::kProducts, Keeps::kRegionInputs};
  if (resolved.recompute() == Config::Recompute::ALWAYS) choices = {Keeps::kRegionInputs};
  if (resolved.recompute() == Config::Recompute::NEVER || std::ranges::count(chain.choices, Keeps::kProducts) == 0)
    choices = {Keeps::kAll};
  const Need first = need_under(choices.front(), own, chain, resolved, copies);
  std::optional<Need> too_large;
  for (const Keeps keeps : choices) {
    Need need = keeps == choices.front() ? first : need_under(keeps, own, chain, resolved, copies);
    if (limit > 0 && need.bytes > limit) {
      if (!too_large || need.bytes < too_large->bytes) too_large = need;
      continue;
    }
    // In a pipeline, only some of a rank's stages need recompute that much.
    if (too_large && resolved.partitions() > 1)
      need.seconds =
          std::lerp(need.seconds, too_large->seconds, (limit - need.bytes) / (too_large->bytes - need.bytes));
    return {need.seconds, 1, too_large.has_value(), first.optimizer_bytes, first.activation_bytes};
  }
  return {too_large.value().seconds, too_large.value().bytes / limit, true, first.optimizer_bytes,
          first.activation_bytes};
}

}  // namespace pipewright

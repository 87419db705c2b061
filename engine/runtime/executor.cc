#include "engine/runtime/executor.h"

#include <ATen/ATen.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <deque>
#include <set>
#include <tuple>

#include "engine/device/meters.h"
#include "engine/runtime/stage_run.h"
#include "engine/transport/collectives.h"
#include "engine/transport/job.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

using Kind = Action::Kind;

std::string describe(const Action& action) {
  if (action.kind == Kind::kReduce) return "the reduction of gradients";
  if (action.kind == Kind::kLoss) return "the loss of the whole batch";
  return absl::StrCat("the ", action.direction() == Direction::kForward ? "forward" : "backward", " of microbatch ",
                      action.microbatch);
}

class Executor {
 public:
  Executor(const PipelineRank& rank, std::span<const Action> actions, std::span<const Microbatch> microbatches,
           const Backward* backward, BatchResults& results, const OnComputed& on_computed, bool are_in_step)
      : rank_(rank),
        remaining_(actions),
        microbatches_(microbatches),
        backward_(backward),
        seeds_(backward != nullptr ? backward->seeds : Seeds()),
        results_(results),
        on_computed_(on_computed) {
    if (rank.mesh.layout().shards() > 1)
      shards_.emplace(rank, backward != nullptr ? &backward->gradients : nullptr, are_in_step);
  }

  void run() {
    connect();
    while (!remaining_.empty()) {
      const Action& action = take_next();
      try {
        perform(action);
      } catch (const LinkError&) {
        throw;
      } catch (const std::exception&) {
        throw Error(absl::StrCat("in ", describe(action), ": ", message_of(std::current_exception())));
      }
    }
    finish_sends();
  }

 private:
  struct Address {
    Direction direction;
    int microbatch;
    Link link;

    auto operator<=>(const Address&) const = default;
  };
  // A parcel holds tensors between the action that makes them and the computation or send that takes them.
  struct Parcel {
    Tensors tensors;
    std::vector<Wait> arrivals;
  };

  void connect() const {
    std::set<int> peers;
    for (const Action& action : remaining_) {
      if (action.is_send() || action.is_receive()) peers.insert(rank_.placement.partition_of(action.peer));
    }
    for (const int peer : peers) rank_.links.connect(peer);
  }

  const Action& take_next() { return std::exchange(remaining_, remaining_.subspan(1)).front(); }

  // The reductions that come right after a backward need not wait for its end, but only for their own buckets. A
  // shard of a gradient is complete only when all replicas have ended theirs.
  void start_due_reductions() {
    while (!shards_ && !remaining_.empty() && remaining_.front().kind == Kind::kReduce &&
           backward_->gradients.is_complete(remaining_.front().bucket())) {
      perform(take_next());
    }
  }

  void perform(const Action& action) {
    if (action.kind == Kind::kReduce) return backward_->gradients.reduce(action.bucket());
    if (action.kind == Kind::kLoss) {
      finish_sends();
      seeds_ = backward_->seeds_after_forwards(results_);
      return;
    }
    const Address address{action.direction(),
                          action.microbatch,
                          {std::min(action.stage, action.peer), std::max(action.stage, action.peer)}};
    if (action.microbatch >= std::ssize(microbatches_)) {
      if (!action.is_send() && !action.is_receive()) shards_.value().settle();
      return;
    }
    if (action.is_send()) return send(address, action.peer);
    if (action.is_receive()) return receive(address, action.peer);

    Messages received = action.kind == Kind::kBackwardWeights ? Messages() : collect(action);
    const bool has_range = !rank_.device.is_cpu();
    if (has_range) Accelerator::get()->push_range(to_string(action));
    const absl::Cleanup end_range = [&] {
      if (has_range) Accelerator::get()->pop_range();
    };
    const Stopwatch watch(on_computed_ ? rank_.device : at::kCPU);
    for (auto& [link, tensors] : compute(action, std::move(received))) {
      parcels_[{action.direction(), action.microbatch, link}].tensors = std::move(tensors);
    }
    if (shards_) shards_->settle();
    if (on_computed_) on_computed_(action, watch.seconds());
  }

  void finish_sends(size_t leave = 0) {
    for (; sending_.size() > leave; sending_.pop_front()) wait_for(sending_.front());
  }

  static void wait_for(const std::vector<Wait>& transfers) {
    for (const Wait& wait : transfers) wait();
  }

  Messages compute(const Action& action, Messages received) {
    const auto [kind, stage, microbatch, peer] = action;
    const auto run = runs_
                         .try_emplace({stage, microbatch}, microbatches_[microbatch], stage, rank_,
                                      backward_ != nullptr ? &backward_->gradients : nullptr,
                                      shards_ ? &*shards_ : nullptr, [this] { start_due_reductions(); })
                         .first;
    Messages sent;
    if (kind == Kind::kForward) {
      sent = run->second.forward(std::move(received), microbatch, results_);
    } else if (kind != Kind::kBackwardWeights) {
      sent = run->second.backward(std::move(received), seeds_[microbatch], kind == Kind::kBackwardInput);
    }
    if (action.ends_backward()) run->second.finish();
    if (action.ends_backward() || backward_ == nullptr) runs_.erase(run);
    return sent;
  }

  Messages collect(const Action& action) {
    Messages messages;
    for (const auto& [link, crossing] : microbatches_[action.microbatch].executable->crossings) {
      if ((action.kind == Kind::kForward ? link.to : link.from) != action.stage) continue;
      auto parcel = parcels_.extract({action.direction(), action.microbatch, link});
      if (parcel.empty()) continue;
      wait_for(parcel.mapped().arrivals);
      messages[link] = std::move(parcel.mapped().tensors);
    }
    return messages;
  }

  void send(const Address& address, int peer) {
    const auto parcel = parcels_.extract(address);
    if (parcel.empty()) return;
    std::vector<Wait>& transfers = sending_.emplace_back();
    for (const at::Tensor& tensor : parcel.mapped().tensors) {
      transfers.push_back(rank_.links.send(for_sending(tensor), rank_.placement.partition_of(peer)));
    }
    finish_sends(kOpenSends);
  }

  // Both ends hold the same graph, so no shapes are sent.
  void receive(const Address& address, int peer) {
    const Executable& executable = *microbatches_[address.microbatch].executable;
    const auto crossing = executable.crossings.find(address.link);
    if (crossing == executable.crossings.end()) return;
    Parcel& parcel = parcels_[address];
    for (const ValueId value :
         address.direction == Direction::kForward ? crossing->second.values : crossing->second.gradients) {
      const TensorType& type = executable.graph->type(value);
      parcel.tensors.push_back(type.empty(rank_.device));
      parcel.arrivals.push_back(rank_.links.receive(parcel.tensors.back(), rank_.placement.partition_of(peer)));
    }
  }

  const PipelineRank& rank_;
  std::span<const Action> remaining_;
  std::span<const Microbatch> microbatches_;
  const Backward* backward_;
  Seeds seeds_;
  BatchResults& results_;
  const OnComputed& on_computed_;

  std::optional<ShardExchange> shards_;
  std::map<std::pair<int, int>, StageRun> runs_;
  std::map<Address, Parcel> parcels_;
  std::deque<std::vector<Wait>> sending_;
};

}  // namespace

std::vector<Link> links_of(std::span<const Microbatch> microbatches) {
  std::set<Link> links;
  for (const Microbatch& microbatch : microbatches) {
    for (const auto& [link, crossing] : microbatch.executable->crossings) links.insert(link);
  }
  return {links.begin(), links.end()};
}

void execute(const PipelineRank& rank, Job& job, std::span<const Action> actions,
             std::span<const Microbatch> microbatches, const Backward* backward, BatchResults& results,
             const OnComputed& on_computed, bool are_in_step) {
  for (const Microbatch& microbatch : microbatches) results.terms.emplace_back(microbatch.terms.size());
  // The executor outlives the failure, so that no buffer of an open transfer is freed before the connections close.
  Executor executor(rank, actions, microbatches, backward, results, on_computed, are_in_step);
  job.abort_on_error([&] { executor.run(); });
}

}  // namespace pipewright

#include "engine/execution/executor.h"

#include <ATen/ATen.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <deque>
#include <set>
#include <tuple>

#include "engine/device/meters.h"
#include "engine/execution/stage_run.h"
#include "engine/transport/exchange.h"
#include "engine/transport/job.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

using Kind = Action::Kind;

class Executor {
 public:
  Executor(const Site& site, std::span<const Microbatch> microbatches, const Backward* backward, StepProducts& products,
           const OnComputed& on_computed)
      : site_(site), microbatches_(microbatches), backward_(backward), products_(products), on_computed_(on_computed) {}

  void perform(const Action& action) {
    const Address address{action.direction(),
                          action.microbatch,
                          {std::min(action.stage, action.peer), std::max(action.stage, action.peer)}};
    if (action.is_send()) return send(address, action.peer);
    if (action.is_receive()) return receive(address, action.peer);

    Messages received = action.kind == Kind::kBackwardWeights ? Messages() : collect(action);
    const bool has_range = !site_.device.is_cpu();
    if (has_range) Accelerator::get()->push_range(to_string(action));
    const absl::Cleanup end_range = [&] {
      if (has_range) Accelerator::get()->pop_range();
    };
    const Stopwatch watch(on_computed_ ? site_.device : at::kCPU);
    for (auto& [link, tensors] : compute(action, std::move(received))) {
      parcels_[{action.direction(), action.microbatch, link}].tensors = std::move(tensors);
    }
    if (on_computed_) on_computed_(action, watch.seconds());
  }

  void finish_sends(size_t leave = 0) {
    for (; sending_.size() > leave; sending_.pop_front()) wait_for(sending_.front());
  }

 private:
  struct Address {
    Direction direction;
    int microbatch;
    Link link;

    auto operator<=>(const Address&) const = default;
  };
  // Between the action that makes it and the one that takes it, be that a stage or a send.
  struct Parcel {
    Tensors tensors;
    std::vector<Wait> arrivals;
  };

  static void wait_for(const std::vector<Wait>& transfers) {
    for (const Wait& wait : transfers) wait();
  }

  Messages compute(const Action& action, Messages received) {
    const auto [kind, stage, microbatch, peer] = action;
    const auto run =
        runs_
            .try_emplace({stage, microbatch}, microbatches_[microbatch], stage, site_.model, site_.device,
                         backward_ != nullptr ? &backward_->gradients : nullptr, site_.placement.recomputes(stage))
            .first;
    Messages sent;
    if (kind == Kind::kForward) {
      sent = run->second.forward(std::move(received), microbatch, products_);
    } else if (kind != Kind::kBackwardWeights) {
      sent = run->second.backward(std::move(received), backward_->pool_scales, kind == Kind::kBackwardInput);
    }
    const bool ends_backward = kind == Kind::kBackward || kind == Kind::kBackwardWeights;
    if (ends_backward) run->second.finish();
    if (ends_backward || backward_ == nullptr) runs_.erase(run);
    return sent;
  }

  Messages collect(const Action& action) {
    Messages messages;
    for (const auto& [link, crossing] : microbatches_[action.microbatch].program->crossings) {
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
      transfers.push_back(site_.links.send(for_sending(tensor), site_.placement.partition_of(peer)));
    }
    finish_sends(kOpenSends);
  }

  // Both ends hold the same graph, so no shapes are sent.
  void receive(const Address& address, int peer) {
    const Program& program = *microbatches_[address.microbatch].program;
    const auto crossing = program.crossings.find(address.link);
    if (crossing == program.crossings.end()) return;
    Parcel& parcel = parcels_[address];
    for (const ValueId value :
         address.direction == Direction::kForward ? crossing->second.values : crossing->second.gradients) {
      const TensorType& type = program.graph.type(value);
      parcel.tensors.push_back(type.empty(site_.device));
      parcel.arrivals.push_back(site_.links.receive(parcel.tensors.back(), site_.placement.partition_of(peer)));
    }
  }

  const Site& site_;
  std::span<const Microbatch> microbatches_;
  const Backward* backward_;
  StepProducts& products_;
  const OnComputed& on_computed_;

  std::map<std::pair<int, int>, StageRun> runs_;
  std::map<Address, Parcel> parcels_;
  std::deque<std::vector<Wait>> sending_;
};

}  // namespace

std::vector<Link> links_of(std::span<const Microbatch> microbatches) {
  std::set<Link> links;
  for (const Microbatch& microbatch : microbatches) {
    for (const auto& [link, crossing] : microbatch.program->crossings) links.insert(link);
  }
  return {links.begin(), links.end()};
}

void execute(const Site& site, Job& job, std::span<const Action> actions, std::span<const Microbatch> microbatches,
             const Backward* backward, StepProducts& products, const OnComputed& on_computed) {
  // The executor outlives the failure, so that no buffer of an open transfer is freed before the connections close.
  Executor executor(site, microbatches, backward, products, on_computed);
  job.or_end([&] {
    std::set<int> peers;
    const Action* last_message = nullptr;
    for (const Action& action : actions) {
      if (!action.is_send() && !action.is_receive()) continue;
      peers.insert(site.placement.partition_of(action.peer));
      last_message = &action;
    }
    for (const int peer : peers) site.links.connect(peer);

    if (backward != nullptr && last_message == nullptr) backward->gradients.allow_reductions();
    for (const Action& action : actions) {
      try {
        executor.perform(action);
        if (backward != nullptr && &action == last_message) backward->gradients.allow_reductions();
      } catch (const LinkError&) {
        throw;
      } catch (const std::exception&) {
        throw Error(absl::StrCat("in the ", action.direction() == Direction::kForward ? "forward" : "backward",
                                 " of microbatch ", action.microbatch, ": ", message_of(std::current_exception())));
      }
    }
    executor.finish_sends();
  });
}

}  // namespace pipewright

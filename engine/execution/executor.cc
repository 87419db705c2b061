#include "engine/execution/executor.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include <deque>
#include <memory>
#include <set>
#include <tuple>

#include "engine/execution/stage_run.h"
#include "engine/transport/exchange.h"
#include "engine/transport/job.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

using Kind = Action::Kind;

// A send holds its tensor until it is waited for. By the time that this many later messages have left, it is long over.
constexpr size_t kOpenMessages = 4;

enum class Cargo : uint8_t { kValues, kGradients };

class Executor {
 public:
  Executor(const Site& site, std::span<const Microbatch> microbatches, const Backward* backward, StepProducts& products)
      : site_(site), microbatches_(microbatches), backward_(backward), products_(products) {}

  void perform(const Action& action) {
    switch (action.kind) {
      case Kind::kForward:
        return forward(action);
      case Kind::kBackward:
        return backward(action);
      case Kind::kSendValues:
        return send({Cargo::kValues, action.microbatch, {action.stage, action.peer}}, action.peer);
      case Kind::kReceiveValues:
        return receive({Cargo::kValues, action.microbatch, {action.peer, action.stage}}, action.peer);
      case Kind::kSendGradients:
        return send({Cargo::kGradients, action.microbatch, {action.peer, action.stage}}, action.peer);
      case Kind::kReceiveGradients:
        return receive({Cargo::kGradients, action.microbatch, {action.stage, action.peer}}, action.peer);
    }
  }

  void finish_sends(size_t leave = 0) {
    for (; sending_.size() > leave; sending_.pop_front()) wait_for(sending_.front());
  }

 private:
  struct Address {
    Cargo cargo;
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

  void forward(const Action& action) {
    auto run = std::make_unique<StageRun>(microbatches_[action.microbatch], action.stage, site_.model,
                                          backward_ != nullptr ? &backward_->gradients : nullptr);
    post(Cargo::kValues, action, run->forward(collect(Cargo::kValues, action), action.microbatch, products_));
    if (backward_ != nullptr) runs_[{action.stage, action.microbatch}] = std::move(run);
  }

  void backward(const Action& action) {
    const auto run = runs_.extract({action.stage, action.microbatch});
    post(Cargo::kGradients, action, run.mapped()->backward(collect(Cargo::kGradients, action), backward_->pool_scales));
  }

  Messages collect(Cargo cargo, const Action& action) {
    Messages messages;
    for (const auto& [link, crossing] : microbatches_[action.microbatch].program->crossings) {
      if ((cargo == Cargo::kValues ? link.to : link.from) != action.stage) continue;
      auto parcel = parcels_.extract({cargo, action.microbatch, link});
      if (parcel.empty()) continue;
      wait_for(parcel.mapped().arrivals);
      messages[link] = std::move(parcel.mapped().tensors);
    }
    return messages;
  }

  void post(Cargo cargo, const Action& action, Messages messages) {
    for (auto& [link, tensors] : messages) parcels_[{cargo, action.microbatch, link}].tensors = std::move(tensors);
  }

  void send(const Address& address, int peer) {
    const auto parcel = parcels_.extract(address);
    if (parcel.empty()) return;
    std::vector<Wait>& transfers = sending_.emplace_back();
    for (const at::Tensor& tensor : parcel.mapped().tensors) {
      transfers.push_back(site_.pipeline.send(for_sending(tensor), site_.placement.partition_of(peer)));
    }
    finish_sends(kOpenMessages);
  }

  // Both ends hold the same graph, so no shapes are sent.
  void receive(const Address& address, int peer) {
    const Program& program = *microbatches_[address.microbatch].program;
    const auto crossing = program.crossings.find(address.link);
    if (crossing == program.crossings.end()) return;
    Parcel& parcel = parcels_[address];
    for (const ValueId value : address.cargo == Cargo::kValues ? crossing->second.values : crossing->second.gradients) {
      const TensorType& type = program.graph.type(value);
      parcel.tensors.push_back(at::empty(type.sizes, type.dtype));
      parcel.arrivals.push_back(site_.pipeline.receive(parcel.tensors.back(), site_.placement.partition_of(peer)));
    }
  }

  const Site& site_;
  std::span<const Microbatch> microbatches_;
  const Backward* backward_;
  StepProducts& products_;

  std::map<std::pair<int, int>, std::unique_ptr<StageRun>> runs_;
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
             const Backward* backward, StepProducts& products) {
  // The executor outlives the failure, so that no buffer of an open transfer is freed before the connections close.
  Executor executor(site, microbatches, backward, products);
  job.or_end([&] {
    for (const Action& action : actions) {
      try {
        executor.perform(action);
      } catch (const LinkError&) {
        throw;
      } catch (const std::exception&) {
        throw Error(absl::StrCat("in the ", action.kind == Kind::kForward ? "forward" : "backward", " of microbatch ",
                                 action.microbatch, ": ", message_of(std::current_exception())));
      }
    }
    executor.finish_sends();
  });
}

}  // namespace pipewright

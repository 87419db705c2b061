// A schedule is data: for each rank of a pipeline, what it does, in order.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

namespace pipewright {

enum class Direction : uint8_t { kForward, kBackward };

struct Action {
  enum class Kind : uint8_t {
    kForward,
    kBackward,  // This computes the gradients of inputs and weights together.
    kBackwardInput,
    kBackwardWeights,  // This may run at any time after kBackwardInput.
    kSendValues,
    kReceiveValues,
    kSendGradients,
    kReceiveGradients,
    kReduce,  // This starts the all-reduce of one bucket of gradients.
    kLoss,    // All ranks put the loss together, after all their forwards and before any backward.
  };
  Kind kind;
  int stage;  // The stage is on the rank that runs the action.
  int microbatch;
  int peer = -1;  // A send or a receive has this stage at its other end, on another rank.

  // A reduction belongs to no stage and no microbatch, and keeps the number of its bucket in `stage`.
  static Action reduce(int bucket) { return {Kind::kReduce, bucket, -1}; }
  int bucket() const { return stage; }
  static Action loss() { return {Kind::kLoss, -1, -1}; }

  bool ends_backward() const { return kind == Kind::kBackward || kind == Kind::kBackwardWeights; }
  bool is_send() const { return kind == Kind::kSendValues || kind == Kind::kSendGradients; }
  bool is_receive() const { return kind == Kind::kReceiveValues || kind == Kind::kReceiveGradients; }
  Direction direction() const {
    const bool forward = kind == Kind::kForward || kind == Kind::kSendValues || kind == Kind::kReceiveValues;
    return forward ? Direction::kForward : Direction::kBackward;
  }

  auto operator<=>(const Action&) const = default;
};

// A stage's forwards come in the order of their microbatches, and so do its backwards. Sends and receives are in an
// order that is safe on a transport that is tagless, unbuffered and blocking. A receive stands as early as that allows,
// so a transport that does not block should post it there and wait only at the action that needs it.
struct Schedule {
  std::vector<std::vector<Action>> ranks;
};

// A send holds its tensors until its rank has started this many more. By then it is long over.
inline constexpr int kOpenSends = 2;

struct TimedAction {
  Action action;
  double start;
  double finish;
};

// Values go from stage `from` to the later stage `to`, and their gradients come back.
struct Link {
  int from;
  int to;

  auto operator<=>(const Link&) const = default;
};

// Returns one rank's actions with those of the forwards first, then the loss, and then the rest. If every rank does so,
// the messages are still in a safe order. Only a schedule that holds all its microbatches anyway keeps its memory.
std::vector<Action> pause_for_loss(std::vector<Action> actions);

std::string to_string(const Action& action);  // "2F0" means that stage 2 runs the forward of microbatch 0.

}  // namespace pipewright

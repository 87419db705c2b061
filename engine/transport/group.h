// A Group is the one interface through which tensors leave a rank.
#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <stdexcept>

namespace pipewright {

// A LinkError means that a peer is gone, or took longer than the timeout.
class LinkError : public std::runtime_error {
 public:
  LinkError(const std::string& message, bool timed_out) : std::runtime_error(message), timed_out_(timed_out) {}
  bool timed_out() const { return timed_out_; }

 private:
  bool timed_out_;
};

// A Wait blocks until a transfer is over, or throws a LinkError. It keeps the tensor alive, and must be called once.
// With NCCL it is the current stream that waits, not the host.
using Wait = std::function<void()>;

// A group is some ranks of a job, numbered from 0. Every call starts a transfer and returns at once. Messages have no
// tags: between two members they match by order alone, and all members start collectives in the same order. Tensors are
// contiguous.
class Group {
 public:
  virtual ~Group() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Before the first send or receive between two members, both call this, and wait for each other. So a member that
  // has several peers takes them in rising order.
  virtual void connect(int /*peer*/) {}

  [[nodiscard]] virtual Wait send(const at::Tensor& tensor, int to) = 0;
  [[nodiscard]] virtual Wait receive(const at::Tensor& tensor, int from) = 0;
  [[nodiscard]] virtual Wait broadcast(const at::Tensor& tensor, int from) = 0;
  // Sums in place. Every member ends with the same bits.
  [[nodiscard]] virtual Wait all_reduce(const at::Tensor& tensor) = 0;
  // In these two, `all` has one more axis than `mine`, in front. For a gather, `mine` may be its own place in `all`.
  [[nodiscard]] virtual Wait all_gather(const at::Tensor& all, const at::Tensor& mine) = 0;
  [[nodiscard]] virtual Wait reduce_scatter(const at::Tensor& mine, const at::Tensor& all) = 0;

  virtual void set_timeout(std::chrono::milliseconds timeout) = 0;
  // Closes every connection, so that each transfer with this rank fails, here and at its other end. Any thread may
  // call it.
  virtual void abort() = 0;
};

}  // namespace pipewright

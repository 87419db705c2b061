// A transport with the worst that NCCL's rules allow, over Gloo. Every transfer blocks where it is started, so nothing
// is buffered and a rank has one order over all its groups. There are no tags. A deadlock ends in a timeout, and two
// ends that start different transfers are caught.
#pragma once

#include <ATen/ATen.h>

#include <set>

#include "engine/transport/gloo_group.h"

namespace pipewright::testing {

class StrictGroup final : public Group {
 public:
  StrictGroup(std::unique_ptr<Group> gloo, at::Device device) : gloo_(std::move(gloo)), device_(device) {}

  int rank() const override { return gloo_->rank(); }
  int size() const override { return gloo_->size(); }

  void connect(int peer) override {
    if (!connected_.insert(peer).second) return;
    const at::Tensor token = at::zeros({1}, device_);
    rank() < peer ? send(token, peer) : receive(token, peer);
  }

  Wait send(const at::Tensor& tensor, int to) override {
    TORCH_CHECK(connected_.contains(to), "a send before connect");
    if (tensor.numel() > 0) gloo_->send(header_of(tensor, 0), to)();
    return finished(gloo_->send(on_host(tensor), to));
  }
  Wait receive(const at::Tensor& tensor, int from) override {
    TORCH_CHECK(connected_.contains(from), "a receive before connect");
    const at::Tensor header = header_of(tensor, 0);
    if (tensor.numel() > 0) gloo_->receive(header, from)();
    TORCH_CHECK(header.equal(header_of(tensor, 0)), "a swapped message: a receive of ", tensor.numel(),
                " elements met a send of ", header[1].item());
    return finished(gloo_->receive(on_host(tensor), from));
  }
  Wait broadcast(const at::Tensor& tensor, int from) override {
    expect_all_at(tensor, 3 + from);
    return finished(gloo_->broadcast(on_host(tensor), from));
  }
  Wait all_reduce(const at::Tensor& tensor) override {
    expect_all_at(tensor, 1);
    return finished(gloo_->all_reduce(on_host(tensor)));
  }
  Wait all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    expect_all_at(mine, 2);
    return finished(gloo_->all_gather(on_host(all), on_host(mine)));
  }
  Wait reduce_scatter(const at::Tensor& mine, const at::Tensor& all) override {
    expect_all_at(mine, -1);
    return finished(gloo_->reduce_scatter(on_host(mine), on_host(all)));
  }

  void set_timeout(std::chrono::milliseconds timeout) override { gloo_->set_timeout(timeout); }
  void abort() override { gloo_->abort(); }

 private:
  static Wait finished(const Wait& wait) {
    wait();
    return [] {};
  }

  static at::Tensor header_of(const at::Tensor& tensor, int64_t call) {
    return at::tensor({call, tensor.numel(), static_cast<int64_t>(tensor.scalar_type())});
  }

  void expect_all_at(const at::Tensor& tensor, int64_t call) {
    const at::Tensor all = at::empty({size(), 3}, at::kLong);
    gloo_->all_gather(all, header_of(tensor, call))();
    TORCH_CHECK(all.equal(header_of(tensor, call).expand_as(all)), "members started different collectives");
  }

  // The simulated device's memory is the host's.
  at::Tensor on_host(const at::Tensor& tensor) const {
    TORCH_CHECK(tensor.device() == device_ && tensor.is_contiguous(),
                "NCCL takes only contiguous tensors on its device");
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.dtype());
  }

  std::unique_ptr<Group> gloo_;
  at::Device device_;
  std::set<int> connected_;
};

}  // namespace pipewright::testing

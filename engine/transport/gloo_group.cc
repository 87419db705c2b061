#include "engine/transport/gloo_group.h"

#include <ATen/ATen.h>
#include <absl/cleanup/cleanup.h>
#include <absl/functional/function_ref.h>
#include <absl/log/absl_check.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <sched.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace pipewright {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

// Returns the tensor's bytes, because Gloo knows only some dtypes.
at::Tensor bytes_of(const at::Tensor& tensor) {
  ABSL_CHECK(tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg());
  return at::from_blob(tensor.data_ptr(), {static_cast<int64_t>(tensor.nbytes())}, [tensor](void*) {}, at::kByte);
}

void done() {}

// A device is a thread that serves sockets. It spins while a sender holds a connection's lock, so it must not take that
// sender's core when it wakes. Under SCHED_BATCH, which it inherits, it does not.
std::shared_ptr<gloo::transport::Device> start_device(const std::string& address) {
  const sched_param priority{};
  const bool changed = sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &priority) == 0;
  const absl::Cleanup restore = [&] {
    if (changed) sched_setscheduler(0, SCHED_OTHER, &priority);
  };
  return c10d::ProcessGroupGloo::createDeviceForHostname(address);
}

// Runs `transfer` on a copy in pinned memory. The tensor is copied in before if `reads`, and back after if `writes`.
template <class Transfer>
Wait through_host(const at::Tensor& tensor, bool reads, bool writes, Transfer transfer) {
  const at::Tensor host = at::empty(tensor.sizes(), at::dtype(tensor.dtype()).pinned_memory(true));
  if (reads) host.copy_(tensor);
  return [=, wait = transfer(host)] {
    wait();
    if (writes) tensor.copy_(host, /*non_blocking=*/true);
  };
}

class Alone final : public Group {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  Wait send(const at::Tensor& /*tensor*/, int /*to*/) override { throw std::logic_error("no rank to send to"); }
  Wait receive(const at::Tensor& /*tensor*/, int /*from*/) override {
    throw std::logic_error("no rank to receive from");
  }
  Wait broadcast(const at::Tensor& /*tensor*/, int /*from*/) override { return done; }
  Wait all_reduce(const at::Tensor& /*tensor*/) override { return done; }
  Wait all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    all.copy_(mine);
    return done;
  }
  Wait reduce_scatter(const at::Tensor& mine, const at::Tensor& all) override {
    mine.copy_(all[0]);
    return done;
  }
  void set_timeout(std::chrono::milliseconds /*timeout*/) override {}
  void abort() override {}
};

class GlooGroup final : public Group {
 public:
  GlooGroup(Membership& membership, const std::string& name, std::vector<int> ranks, int index,
            std::chrono::milliseconds timeout)
      : ranks_(std::move(ranks)), waiting_(membership.waiting()), timeout_(timeout) {
    const auto store = c10::make_intrusive<c10d::PrefixStore>(name, membership.store());
    // Groups share one device for as long as any lives.
    static std::weak_ptr<gloo::transport::Device> shared_device;
    auto device = shared_device.lock();
    if (device == nullptr) shared_device = device = start_device(membership.address());
    auto options = c10d::ProcessGroupGloo::Options::create(timeout);
    options->devices.push_back(std::move(device));
    options->threads = 1;
    translate(kEveryone, [&] { gloo_ = c10::make_intrusive<c10d::ProcessGroupGloo>(store, index, size(), options); });
  }

  int rank() const override { return gloo_->getRank(); }
  int size() const override { return static_cast<int>(ranks_.size()); }

  Wait send(const at::Tensor& tensor, int to) override {
    if (!tensor.is_cpu())
      return through_host(tensor, true, false, [&](const at::Tensor& host) { return send(host, to); });
    return start(bytes_of(tensor), to, [&](auto& tensors) { return gloo_->send(tensors, to, kTag); });
  }
  Wait receive(const at::Tensor& tensor, int from) override {
    if (!tensor.is_cpu())
      return through_host(tensor, false, true, [&](const at::Tensor& host) { return receive(host, from); });
    return start(bytes_of(tensor), from, [&](auto& tensors) { return gloo_->recv(tensors, from, kTag); });
  }
  Wait broadcast(const at::Tensor& tensor, int from) override {
    if (!tensor.is_cpu())
      return through_host(tensor, from == rank(), from != rank(),
                          [&](const at::Tensor& host) { return broadcast(host, from); });
    c10d::BroadcastOptions options;
    options.rootRank = from;
    return start(bytes_of(tensor), kEveryone, [&](auto& tensors) { return gloo_->broadcast(tensors, options); });
  }
  Wait all_reduce(const at::Tensor& tensor) override {
    if (!tensor.is_cpu())
      return through_host(tensor, true, true, [&](const at::Tensor& host) { return all_reduce(host); });
    return start(tensor.is_complex() ? at::view_as_real(tensor) : tensor, kEveryone,
                 [&](auto& tensors) { return gloo_->allreduce(tensors); });
  }
  Wait all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    if (!all.is_cpu())
      return through_host(all, false, true, [&](const at::Tensor& host) { return all_gather(host, mine.cpu()); });
    if (mine.nbytes() > kSmallBytes) {
      if (mine.data_ptr() != all[rank()].data_ptr()) all[rank()].copy_(mine);
      return trade([&](int /*peer*/) { return mine; }, [&](int peer) { return all[peer]; });
    }
    return start(bytes_of(mine), kEveryone, [&](auto& tensors) {
      std::vector<std::vector<at::Tensor>> rows{bytes_of(all).chunk(size())};
      return gloo_->allgather(rows, tensors);
    });
  }
  Wait reduce_scatter(const at::Tensor& mine, const at::Tensor& all) override {
    if (!all.is_cpu())
      return through_host(mine, false, true, [&](const at::Tensor& host) { return reduce_scatter(host, all.cpu()); });
    std::vector<at::Tensor> terms{all[rank()]};
    const int first = rank() == 0 ? 1 : 0;
    const Wait wait = trade([&](int peer) { return all[peer]; },
                            [&](int peer) { return peer == first ? mine : terms.emplace_back(at::empty_like(mine)); });
    return [=] {
      wait();
      for (const at::Tensor& term : terms) mine.add_(term);
    };
  }

  void set_timeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout_ = timeout); }

  // Gloo has no call for this, but one timeout closes all of a group's connections. A receive from a peer that is gone
  // fails before it can time out, so each is tried.
  void abort() override {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      try {
        std::vector<at::Tensor> never{at::empty({1})};
        gloo_->recv(never, peer, kTag + 1)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        continue;
      }
    }
  }

 private:
  static constexpr int kTag = 0;
  static constexpr int kTradeTag = 2;
  static constexpr int kEveryone = -1;
  static constexpr size_t kSmallBytes = size_t{1} << 16;

  // Sends every peer a tensor, and receives one from each. Gloo's own all-gather and reduce-scatter would first copy
  // all the tensors, and its reduce-scatter would move twice their bytes.
  Wait trade(absl::FunctionRef<at::Tensor(int peer)> to, absl::FunctionRef<at::Tensor(int peer)> from) {
    std::vector<Wait> waits;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      waits.push_back(
          start(bytes_of(from(peer)), peer, [&](auto& tensors) { return gloo_->recv(tensors, peer, kTradeTag); }));
      waits.push_back(
          start(bytes_of(to(peer)), peer, [&](auto& tensors) { return gloo_->send(tensors, peer, kTradeTag); }));
    }
    return [waits] {
      for (const Wait& wait : waits) wait();
    };
  }

  template <class Post>
  Wait start(const at::Tensor& tensor, int peer, Post post) {
    if (tensor.numel() == 0) return done;
    std::vector<at::Tensor> tensors{tensor};
    Work work;
    translate(peer, [&] { work = post(tensors); });
    // Left to itself, a send or a receive keeps the timeout that the group was made with.
    return [this, peer, work] { translate(peer, [&] { peer == kEveryone ? work->wait() : work->wait(timeout_); }); };
  }

  template <class Call>
  void translate(int peer, Call call) const {
    ++waiting_;
    const absl::Cleanup done_waiting = [&] { --waiting_; };
    try {
      call();
    } catch (const std::exception& error) {
      std::vector<int> others = peer == kEveryone ? ranks_ : std::vector{ranks_[peer]};
      if (gloo_) std::erase(others, ranks_[rank()]);
      const std::string who = absl::StrCat(others.size() == 1 ? "rank " : "one of ranks ", absl::StrJoin(others, ", "));
      if (absl::StrContainsIgnoreCase(error.what(), "timed out") ||
          absl::StrContainsIgnoreCase(error.what(), "timeout")) {
        throw LinkError(absl::StrCat("waited too long for ", who,
                                     ". If that rank is slow rather than stuck, raise timeout_seconds."),
                        /*timed_out=*/true);
      }
      throw LinkError(
          absl::StrCat("lost its connection to ", who, ". Check that the machines can reach each other on all ports."),
          /*timed_out=*/false);
    }
  }

  std::vector<int> ranks_;
  std::atomic<int>& waiting_;
  std::chrono::milliseconds timeout_;
  c10::intrusive_ptr<c10d::ProcessGroupGloo> gloo_;
};

}  // namespace

std::unique_ptr<Group> make_gloo_group(Membership& membership, const std::string& name, const std::vector<int>& ranks,
                                       int index, std::chrono::milliseconds timeout) {
  return std::make_unique<GlooGroup>(membership, name, ranks, index, timeout);
}

std::unique_ptr<Group> make_group_of_one() { return std::make_unique<Alone>(); }

}  // namespace pipewright

#include <ATen/cuda/CUDAContext.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <nvtx3/nvToolsExt.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <cstdlib>
#include <future>
#include <set>
#include <thread>

#include "engine/device/accelerator.h"
#include "kernels/gpu/launcher.h"

namespace pipewright {
namespace {

using Nccl = c10::intrusive_ptr<c10d::ProcessGroupNCCL>;

// This class shuts down the process's communicators. An abort may wait for kernels of other groups, or for other ranks,
// so all aborts run at once, each on its own thread. They must come before CUDA shuts down, which is too early for
// static destructors.
class Endings {
 public:
  static Endings& get() {
    static Endings& endings = *new Endings;
    return endings;
  }

  void add(const Nccl& nccl, at::Device device) {
    const std::scoped_lock lock(mutex_);
    if (live_.empty() && aborts_.empty()) on_exit([](int status, void*) { get().finish(status); }, nullptr);
    live_.push_back(nccl);
    device_ = device;
  }

  // Starts the aborts and does not wait for them.
  void abort_all() {
    const std::scoped_lock lock(mutex_);
    for (Nccl& nccl : std::exchange(live_, {})) {
      std::packaged_task<void()> abort([leaked = nccl.release()] { leaked->abort(); });
      aborts_.push_back(abort.get_future());
      std::thread(std::move(abort)).detach();
    }
    aborted_ = true;
  }
  bool aborted() const { return aborted_; }

 private:
  void finish(int status) {
    // A rank that reads no loss may not have waited for its last send.
    if (status == 0 && !aborted_ && cudaSetDevice(device_.index()) == cudaSuccess) cudaDeviceSynchronize();
    abort_all();
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    for (const std::future<void>& abort : aborts_) {
      if (abort.wait_until(deadline) == std::future_status::ready) continue;
      std::fflush(nullptr);
      std::_Exit(status);
    }
  }

  std::mutex mutex_;
  std::vector<Nccl> live_;
  std::vector<std::future<void>> aborts_;
  std::atomic<bool> aborted_ = false;
  at::Device device_ = at::kCUDA;
};

// c10d runs each transfer on a stream of its own. That stream first waits, by an event, for what the current stream has
// been given so far; and a Wait makes the current stream wait for the transfer. Neither blocks the host.
class NcclGroup final : public Group {
 public:
  NcclGroup(const c10::intrusive_ptr<c10d::Store>& store, const std::string& name, std::vector<int> ranks, int index,
            std::chrono::milliseconds timeout, at::Device device)
      : ranks_(std::move(ranks)), device_(device) {
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = timeout;
    options->group_name = name;
    options->global_ranks_in_group.assign(ranks_.begin(), ranks_.end());
    nccl_ = c10::make_intrusive<c10d::ProcessGroupNCCL>(c10::make_intrusive<c10d::PrefixStore>(name, store), index,
                                                        size(), options);
    // The communicator is made on first use, by all members at once.
    all_reduce(token())();
    c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
    Endings::get().add(nccl_, device);
  }

  int rank() const override { return nccl_->getRank(); }
  int size() const override { return static_cast<int>(ranks_.size()); }

  // Each pair has a communicator of its own, and each direction connects on its first use.
  void connect(int peer) override {
    if (!connected_.insert(peer).second) return;
    for (const bool sends : {rank() < peer, rank() > peer}) (sends ? send(token(), peer) : receive(token(), peer))();
    c10::cuda::getCurrentCUDAStream(device_.index()).synchronize();
  }

  Wait send(const at::Tensor& tensor, int to) override {
    return start(bytes_of(tensor), [&](auto& tensors) { return nccl_->send(tensors, to, 0); });
  }
  Wait receive(const at::Tensor& tensor, int from) override {
    return start(bytes_of(tensor), [&](auto& tensors) { return nccl_->recv(tensors, from, 0); });
  }
  Wait broadcast(const at::Tensor& tensor, int from) override {
    c10d::BroadcastOptions options;
    options.rootRank = from;
    return start(bytes_of(tensor), [&](auto& tensors) { return nccl_->broadcast(tensors, options); });
  }
  Wait all_reduce(const at::Tensor& tensor) override {
    return start(tensor.is_complex() ? at::view_as_real(tensor) : tensor,
                 [&](auto& tensors) { return nccl_->allreduce(tensors); });
  }
  Wait all_gather(const at::Tensor& all, const at::Tensor& mine) override {
    return start(bytes_of(mine), [&, whole = bytes_of(all)](auto& tensors) mutable {
      return nccl_->_allgather_base(whole, tensors[0]);
    });
  }

  void set_timeout(std::chrono::milliseconds timeout) override { nccl_->setTimeout(timeout); }
  void abort() override { Endings::get().abort_all(); }

 private:
  at::Tensor token() const { return at::zeros({1}, at::device(device_).dtype(at::kFloat)); }
  static at::Tensor bytes_of(const at::Tensor& tensor) {
    return tensor.as_strided({tensor.numel()}, {1}).view(at::kByte);
  }

  template <class Post>
  Wait start(const at::Tensor& tensor, Post post) {
    if (tensor.numel() == 0) return [] {};
    std::vector<at::Tensor> tensors{tensor};
    c10::intrusive_ptr<c10d::Work> work;
    translate([&] { work = post(tensors); });
    return [this, work, tensor] { translate([&] { work->wait(); }); };
  }

  template <class Call>
  void translate(Call call) const {
    if (Endings::get().aborted()) throw LinkError("NCCL has been aborted.", /*timed_out=*/false);
    try {
      call();
    } catch (const c10::DistError& error) {
      throw LinkError(
          absl::StrCat("NCCL failed among ranks ", absl::StrJoin(ranks_, ", "), ": ", error.what_without_backtrace()),
          /*timed_out=*/false);
    }
  }

  std::vector<int> ranks_;
  at::Device device_;
  Nccl nccl_;
  std::set<int> connected_;
};

class Cuda final : public Accelerator {
 public:
  at::DeviceType type() const override { return at::kCUDA; }
  std::string versions() const override {
    return absl::StrFormat("CUDA %d.%d, NCCL %d.%d", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, NCCL_MAJOR,
                           NCCL_MINOR);
  }

  // This asks CUDA directly, because c10 would warn of a missing driver.
  int count() const override {
    int count = 0;
    return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
  }

  Gpu describe(int index) const override {
    const cudaDeviceProp& gpu = *at::cuda::getDeviceProperties(static_cast<c10::DeviceIndex>(index));
    return {gpu.name, absl::BytesToHexString({gpu.uuid.bytes, sizeof gpu.uuid.bytes}),
            static_cast<int64_t>(gpu.totalGlobalMem)};
  }

  at::Device open(int index) override {
    const at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(index));
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(device.index());
    kernels::gpu::set_launcher(at::kCUDA, kernels::gpu::launch_on_cuda);
    return device;
  }

  Usage usage(at::Device device) const override {
    const auto all = c10::cuda::CUDACachingAllocator::getDeviceStats(device.index()).allocated_bytes[0];
    return {all.current, all.peak};
  }
  void reset_peak(at::Device device) override { c10::cuda::CUDACachingAllocator::resetPeakStats(device.index()); }

  void push_range(const std::string& name) override { nvtxRangePushA(name.c_str()); }
  void pop_range() override { nvtxRangePop(); }

  std::unique_ptr<Group> make_group(Membership& membership, const std::string& name, const std::vector<int>& ranks,
                                    int index, std::chrono::milliseconds timeout, at::Device device) override {
    // By default NCCL skips the loopback interface, and may pick a different interface from the job's.
    setenv("NCCL_SOCKET_IFNAME", absl::StrCat("=", interface_of(membership.address())).c_str(), /*overwrite=*/0);
    // c10d would ask for a dump through the store, under a key that outlasts a restart, and wait a minute for it.
    setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/0);
    setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0", /*overwrite=*/0);
    return std::make_unique<NcclGroup>(membership.store(), name, ranks, index, timeout, device);
  }
};

}  // namespace

Accelerator* built_in_accelerator() {
  static Cuda cuda;
  return &cuda;
}

}  // namespace pipewright

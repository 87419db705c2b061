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
#include <mutex>
#include <set>
#include <thread>

#include "engine/device/accelerator.h"
#include "engine/device/nccl_settings.h"
#include "kernels/gpu/launcher.h"
#include "launcher/nccl_error.h"

namespace pipewright {
namespace {

// c10d's watchdog would end the process when a transfer fails or times out. Here it only takes note, and `poll` throws.
// TORCH_NCCL_ASYNC_ERROR_HANDLING cannot serve for that: torchrun sets it, and it also holds for the program's groups.
class PolledNccl final : public c10d::ProcessGroupNCCL {
 public:
  PolledNccl(c10::intrusive_ptr<c10d::Store> store, int rank, int size, c10::intrusive_ptr<Options> options)
      : ProcessGroupNCCL(std::move(store), rank, size, std::move(options)) {
    asyncErrorHandling_ = c10d::NoHandling;
  }

  // Returns whether transfers are under way.
  bool poll() {
    if (const c10d::ErrorType error = getError(); error != c10d::ErrorType::SUCCESS) throw explain(error);
    // After an error the watchdog may hold this lock for many seconds.
    const std::unique_lock lock(workMetaListMutex_, std::try_to_lock);
    return !lock.owns_lock() || !workMetaList_.empty();
  }

 private:
  NcclError explain(c10d::ErrorType error) {
    const std::string where =
        absl::StrCat("in a transfer among ranks ", absl::StrJoin(options_->global_ranks_in_group, ", "));
    if (error == c10d::ErrorType::TIMEOUT) return {NcclError::Kind::kTimeout, where};
    std::unique_lock lock(mutex_);
    auto communicators = devNCCLCommMap_;
    lock.unlock();
    for (auto& [key, communicator] : communicators) {
      if (const std::exception_ptr cause = checkForNCCLErrors(communicator))
        return NcclError::from_c10d(absl::StrCat(where, ": ", message_of(cause)));
    }
    return {NcclError::Kind::kRemote, where};
  }
};

using Nccl = c10::intrusive_ptr<PolledNccl>;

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

  std::vector<Nccl> live() {
    const std::scoped_lock lock(mutex_);
    return live_;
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

bool poll_all() {
  bool busy = false;
  for (const Nccl& nccl : Endings::get().live()) busy |= nccl->poll();
  return busy;
}

// c10d runs each transfer on a stream of its own. That stream first waits, by an event, for what the current stream has
// been given so far; and a Wait makes the current stream wait for the transfer. Neither blocks the host.
//
// It gives each pair of members one communicator and one stream, on which a send would queue behind a receive that is
// still waiting. So messages to a lower member go through a second process group.
class NcclGroup final : public Group {
 public:
  NcclGroup(c10::intrusive_ptr<c10d::Store> store, std::string name, std::vector<int> ranks, int index,
            std::chrono::milliseconds timeout, at::Device device)
      : store_(std::move(store)),
        name_(std::move(name)),
        ranks_(std::move(ranks)),
        index_(index),
        timeout_(timeout),
        device_(device),
        nccl_(make_process_group(name_)) {
    // The communicator is made on first use, by all members at once.
    all_reduce(token())();
    c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
  }

  int rank() const override { return index_; }
  int size() const override { return static_cast<int>(ranks_.size()); }

  // A direction's communicator is made on its first use, by both ends at once. Both take the upward direction first.
  void connect(int peer) override {
    if (!connected_.insert(peer).second) return;
    if (!downward_) downward_ = make_process_group(name_ + "/downward");
    for (const bool sends : {rank() < peer, rank() > peer}) (sends ? send(token(), peer) : receive(token(), peer))();
    c10::cuda::getCurrentCUDAStream(device_.index()).synchronize();
  }

  Wait send(const at::Tensor& tensor, int to) override {
    return start(bytes_of(tensor), [&](auto& tensors) { return carrier(index_, to).send(tensors, to, 0); });
  }
  Wait receive(const at::Tensor& tensor, int from) override {
    return start(bytes_of(tensor), [&](auto& tensors) { return carrier(from, index_).recv(tensors, from, 0); });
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
  Wait reduce_scatter(const at::Tensor& mine, const at::Tensor& all) override {
    const auto real = [](const at::Tensor& tensor) { return tensor.is_complex() ? at::view_as_real(tensor) : tensor; };
    const Wait wait = start(real(mine), [&, terms = real(all)](auto& tensors) mutable {
      return nccl_->_reduce_scatter_base(tensors[0], terms);
    });
    return [wait, all] { wait(); };
  }

  void set_timeout(std::chrono::milliseconds timeout) override {
    nccl_->setTimeout(timeout_ = timeout);
    if (downward_) downward_->setTimeout(timeout);
  }
  void abort() override { Endings::get().abort_all(); }

 private:
  Nccl make_process_group(const std::string& name) const {
    const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
    options->timeout = timeout_;
    options->group_name = name;
    options->global_ranks_in_group.assign(ranks_.begin(), ranks_.end());
    Nccl nccl =
        c10::make_intrusive<PolledNccl>(c10::make_intrusive<c10d::PrefixStore>(name, store_), index_, size(), options);
    Endings::get().add(nccl, device_);
    return nccl;
  }
  PolledNccl& carrier(int from, int to) const { return from < to ? *nccl_ : *downward_; }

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
      const NcclError cause = NcclError::from_c10d(
          absl::StrCat("among ranks ", absl::StrJoin(ranks_, ", "), ": ", error.what_without_backtrace()));
      if (cause.kind() == NcclError::Kind::kLocal) throw Error(cause.what());
      throw LinkError(cause.what(), /*timed_out=*/cause.kind() == NcclError::Kind::kTimeout);
    }
  }

  c10::intrusive_ptr<c10d::Store> store_;
  std::string name_;
  std::vector<int> ranks_;
  int index_;
  std::chrono::milliseconds timeout_;
  at::Device device_;
  Nccl nccl_;  // It carries the collectives, and messages to a higher member.
  Nccl downward_;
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

  // c10's MaybeSetDevice would spare a context, but its allocator calls cudaMalloc without applying a deferred choice.
  // A job on the CPU needs no GPU, so an error is left for `open` to meet again.
  void select(int index) override {
    if (c10::cuda::SetDevice(static_cast<c10::DeviceIndex>(index)) != cudaSuccess) cudaGetLastError();
  }

  at::Device open(int index) override {
    const at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(index));
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::set_device(device.index());
    kernels::gpu::set_launcher(at::kCUDA, {kernels::gpu::launch_on_cuda, kernels::gpu::launch_program_on_cuda});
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
    std::call_once(first_group_, [&] {
      set_nccl_defaults(interface_of(membership.address()), nccl_conf_files());
      membership.monitor(poll_all);
    });
    return std::make_unique<NcclGroup>(membership.store(), name, ranks, index, timeout, device);
  }

 private:
  std::once_flag first_group_;
};

}  // namespace

Accelerator* built_in_accelerator() {
  static Cuda cuda;
  return &cuda;
}

}  // namespace pipewright

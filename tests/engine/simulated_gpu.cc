#include "tests/engine/simulated_gpu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <absl/cleanup/cleanup.h>
#include <unistd.h>

#include "engine/device/accelerator.h"
#include "engine/memory/allocator.h"
#include "ir/graph.h"
#include "kernels/gpu/launcher.h"
#include "kernels/rows/launch.h"
#include "tests/engine/strict_group.h"

namespace pipewright::testing {
namespace {

constexpr c10::DeviceType kType = c10::kPrivateUse1;
const at::Device kDevice(kType, 0);

bool installed = false;
int64_t waits = 0;
int64_t bytes_sent = 0;
std::map<const void*, int64_t> casts;

struct Work {
  bool is_counted = false;
  int64_t launches = 0;
  int64_t bytes = 0;
} work;

class DeviceAllocator final : public c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr data = at::getCPUAllocator()->allocate(bytes);
    // Unlike fresh pages, a GPU's memory holds anything. These bits are a NaN.
    if (bytes > 0) std::memset(data.get(), 0xff, bytes);
    data.unsafe_set_device(kDevice);
    return data;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

// An event is the time at which it was recorded.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  using Clock = std::chrono::steady_clock;
  at::Device exchangeDevice(at::Device /*device*/) const override { return kDevice; }
  at::Device getDevice() const override { return kDevice; }
  c10::Stream getStream(at::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, kDevice);
  }
  c10::Stream getStreamFromGlobalPool(at::Device device, bool /*is_high_priority*/) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream /*stream*/) const noexcept override { return getStream(kDevice); }
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    delete static_cast<Clock::time_point*>(std::exchange(*event, new Clock::time_point(Clock::now())));
  }
  bool queryEvent(void* /*event*/) const override { return true; }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void synchronizeEvent(void* /*event*/) const override { ++waits; }
  double elapsedTime(void* from, void* to, c10::DeviceIndex /*index*/) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Clock::time_point*>(to) -
                                                     *static_cast<Clock::time_point*>(from))
        .count();
  }
} guard;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return at::getCPUAllocator(); }
} hooks;

// The same storage, as a tensor of the other device. It starts without a history.
at::Tensor seen_from(c10::DispatchKey key, const at::Tensor& tensor) {
  const at::Device device = key == c10::DispatchKey::CPU ? at::kCPU : kDevice;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const at::Device real = storage.device();
  storage._mutable_data_ptr_no_checks().unsafe_set_device(device);
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(tensor.storage()), c10::DispatchKeySet(key),
                                                               tensor.dtype());
  storage._mutable_data_ptr_no_checks().unsafe_set_device(real);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

// Views and allocations start nothing, and the vendors' kernels for products and attention are left out.
void count_work(const c10::FunctionSchema& schema, const Tensors& read, const Tensors& returned) {
  const std::string& name = schema.name();
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  if (std::ranges::any_of(schema.returns(), is_view) || name.ends_with("mm") || name.find("attention") != name.npos ||
      name == "aten::_local_scalar_dense" || name == "aten::resize_") {
    return;
  }
  ++work.launches;
  // An `out` argument is only written, and so is what is copied to or filled.
  const bool overwrites = name == "aten::copy_" || name == "aten::fill_" || name == "aten::zero_" ||
                          std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
  // An index reaches as much of a table as the other tensors hold.
  const bool has_table = name.find("index") != name.npos;
  for (const Tensors* tensors : {&read, &returned}) {
    for (const at::Tensor& tensor : *tensors) {
      const bool is_skipped =
          !tensor.defined() || (has_table && tensor.is_same(read.front())) || (overwrites && tensors == &returned);
      if (!is_skipped) work.bytes += static_cast<int64_t>(without_repeats(tensor).nbytes());
    }
  }
}

void count(const std::string& name, std::span<const c10::IValue> arguments) {
  if (name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::equal") ++waits;
  if (name != "aten::copy_") return;
  const at::Tensor& to = arguments[0].toTensor();
  const at::Tensor& from = arguments[1].toTensor();
  if (to.is_cpu() != from.is_cpu() && !arguments[2].toBool()) ++waits;
  if (from.is_cpu()) bytes_sent += static_cast<int64_t>(to.nbytes());
  if (to.element_size() < from.element_size()) ++casts[from.storage().data()];
}

// For the length of an operator, the storages of its arguments are the CPU's.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const std::span<c10::IValue> arguments = std::span(*stack).last(schema.arguments().size());
  const bool is_copy = name == "aten::copy_";
  count(name, arguments);
  const Tensors read = flatten_tensors(arguments);

  std::vector<std::pair<at::Tensor, at::Tensor>> stand_ins;
  for (c10::IValue& argument : arguments) {
    if (argument.isDevice()) argument = at::Device(at::kCPU);
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      TORCH_CHECK(tensor.storage().device() == tensor.device(), name, " was given a false address");
      TORCH_CHECK(!tensor.is_cpu() || is_copy || tensor.dim() == 0, name,
                  " expected all tensors to be on the same device");
      return stand_ins.emplace_back(tensor, tensor.is_cpu() ? tensor : seen_from(c10::DispatchKey::CPU, tensor)).second;
    });
  }
  const auto move_storage = [](const at::Tensor& tensor, at::Device device) {
    tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  };
  {
    const absl::Cleanup restore = [&] {
      for (const auto& [real, stand_in] : stand_ins) move_storage(real, real.device());
    };
    for (const auto& [real, stand_in] : stand_ins) move_storage(real, at::kCPU);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.callBoxed(stack);
  }
  for (const auto& [real, stand_in] : stand_ins) {
    if (!TensorType::of(real).same_view(TensorType::of(stand_in))) {
      real.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides(),
                                                        stand_in.storage_offset());
    }
  }
  for (c10::IValue& value : std::span(*stack).last(schema.returns().size())) {
    value = map_tensors(value, [&](const at::Tensor& result) {
      for (const auto& [real, stand_in] : stand_ins) {
        if (result.is_same(stand_in)) return real;
      }
      if (!result.defined()) return result;
      move_storage(result, kDevice);
      return seen_from(c10::DispatchKey::PrivateUse1, result);
    });
  }
  if (work.is_counted) count_work(schema, read, flatten_tensors(std::span(*stack).last(schema.returns().size())));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                         std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(
      sizes, strides, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(dtype));
}

// LibTorch has a fused cell for every device but the CPU.
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& input_gates, const at::Tensor& hidden_gates,
                                                         const at::Tensor& cell,
                                                         const std::optional<at::Tensor>& input_bias,
                                                         const std::optional<at::Tensor>& hidden_bias) {
  const bool biased = input_bias && input_bias->defined();
  const std::vector<at::Tensor> gates =
      (biased ? input_gates + hidden_gates + *input_bias + *hidden_bias : input_gates + hidden_gates).chunk(4, 1);
  const at::Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, at::Tensor()};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& input_gates, const at::Tensor& hidden_gates,
                                            const at::Tensor& state, const std::optional<at::Tensor>& input_bias,
                                            const std::optional<at::Tensor>& hidden_bias) {
  const bool biased = input_bias && input_bias->defined();
  const std::vector<at::Tensor> x = (biased ? input_gates + *input_bias : input_gates).chunk(3, 1);
  const std::vector<at::Tensor> h = (biased ? hidden_gates + *hidden_bias : hidden_gates).chunk(3, 1);
  const at::Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {candidate + (x[1] + h[1]).sigmoid() * (state - candidate), at::Tensor()};
}

at::Tensor& wide_product(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b, at::ScalarType dtype,
                         const at::Scalar& beta, const at::Scalar& alpha, at::Tensor& out) {
  TORCH_CHECK(is_16_bit(a.scalar_type()) && a.dtype() == b.dtype() && dtype == at::kFloat && out.dtype() == dtype);
  const Work before = work;
  at::addmm_out(out, addend, a.to(dtype), b.to(dtype), beta, alpha);
  work = before;
  return out;
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& /*key*/, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool /*is_causal*/,
                         std::optional<double> /*scale*/, bool /*is_grouped*/) {
  const bool is_fused = work.is_counted && query.dim() == 4 && query.size(3) == value.size(3) && !mask && dropout == 0;
  return static_cast<int64_t>(is_fused ? at::SDPBackend::flash_attention : at::SDPBackend::math);
}

void launch_kernel(const kernels::gpu::RowKernel& kernel, c10::Device device) {
  namespace gpu = kernels::gpu;
  const auto bytes = [](gpu::Floats floats) { return floats.type == gpu::Floats::Type::kFloat ? 4 : 2; };
  ++work.launches;
  if (const auto* loss = std::get_if<gpu::CrossEntropy>(&kernel))
    work.bytes += 2 * loss->rows.count * bytes(loss->logits);
  if (const auto* pass = std::get_if<gpu::ScaleAndSquare>(&kernel))
    work.bytes += (pass->factor != 1 ? 2 : 1) * pass->rows.count * bytes(pass->gradients);
  gpu::launch_on_cpu(kernel, device);
}

std::optional<std::string> launch_program(const kernels::rows::Launch& launch, c10::Device device) {
  namespace rows = kernels::rows;
  const auto add = [&](const rows::Port& port, const rows::Array& array, int64_t count) {
    for (int axis = 0; axis < rows::kMostAxes; ++axis) count *= array.strides[axis] != 0 ? launch.sizes[axis] : 1;
    if (array.data != nullptr) work.bytes += count * port.width * rows::bytes_of(port.dtype);
  };
  ++work.launches;
  for (size_t i = 0; i < launch.inputs.size(); ++i) add(launch.program.inputs[i], launch.inputs[i], 1);
  for (size_t i = 0; const rows::Port& port : launch.program.outputs)
    add(port, launch.outputs[i++], port.rows == rows::Port::Rows::kOne ? launch.parts : 1);
  return kernels::gpu::launch_program_on_cpu(launch, device);
}

// CUDA's takes integers, and the CPU's does not.
at::Tensor histogram(const at::Tensor& numbers, int64_t bins, const at::Scalar& least, const at::Scalar& most) {
  at::Tensor counts = at::empty({bins}, numbers.options().dtype(at::kDouble));
  return at::histc_out(counts, numbers.to(at::kDouble), bins, least, most).to(numbers.scalar_type());
}

// These are the oracle for the engine's own casts. The macros expect the library under this name.
void register_autocast(torch::Library& m) {
  using namespace at;  // NOLINT(google-build-using-namespace): they name its types bare.
#define REDUCED(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FULL(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FULL_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(REDUCED)
  AT_FORALL_FP32(FULL)
  AT_FORALL_FP32_SET_OPT_DTYPE(FULL_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(WIDEST)
}

class SimulatedGpu final : public Accelerator {
 public:
  explicit SimulatedGpu(bool shared) : shared_(shared) {}

  at::DeviceType type() const override { return kType; }
  std::string versions() const override { return "simulated"; }
  int count() const override { return 1; }
  Gpu describe(int /*index*/) const override {
    return {"simulated", shared_ ? "shared" : absl::StrCat(getpid()), int64_t{64} << 30};
  }
  at::Device open(int /*index*/) override { return kDevice; }
  Usage usage(at::Device /*device*/) const override { return {bytes_in_cpu_tensors(), peak_of_cpu_tensors()}; }
  void reset_peak(at::Device /*device*/) override { reset_peak_of_cpu_tensors(); }
  void push_range(const std::string& /*name*/) override { ABSL_CHECK_EQ(open_ranges_++, 0); }
  void pop_range() override { ABSL_CHECK_EQ(--open_ranges_, 0); }

  std::unique_ptr<Group> make_group(Membership& membership, const std::string& name, const std::vector<int>& ranks,
                                    int index, std::chrono::milliseconds timeout, at::Device device) override {
    ABSL_CHECK(!shared_);
    return std::make_unique<StrictGroup>(make_gloo_group(membership, name, ranks, index, timeout), device);
  }

 private:
  bool shared_;
  int open_ranges_ = 0;
};

}  // namespace

void install_simulated_gpu(bool share) {
  c10::register_privateuse1_backend("simulated");
  c10::SetAllocator(kType, &allocator);
  c10::impl::DeviceGuardImplRegistrar(kType, &guard);
  at::RegisterPrivateUse1HooksInterface(&hooks);

  const auto on_cpu = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>(); };
  static torch::Library all(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  static torch::Library aten(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  static torch::Library tracked(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradPrivateUse1, __FILE__,
                                __LINE__);
  all.fallback(on_cpu());
  aten.impl("empty.memory_format", empty).impl("empty_strided", empty_strided).impl("histc", histogram);
  aten.impl("addmm.dtype_out", wide_product);
  // Their versions for any device would look for kernels that a real back end has.
  for (const char* name : {"copy_", "_convolution", "convolution", "convolution_backward", "logsumexp"})
    aten.impl(name, on_cpu());
  // CUDA has one kernel for each of these, and for attention without a mask.
  for (const char* name : {"_foreach_mul_.Scalar", "_foreach_mul_.Tensor", "_foreach_add_.Scalar",
                           "_foreach_norm.Scalar", "_foreach_zero_"})
    aten.impl(name, on_cpu());
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  // As with CUDA, moving a module gives its parameters new contents, and keeps the parameters.
  for (torch::Library* library : {&aten, &tracked})
    library->impl("_has_compatible_shallow_copy_type", [](const at::Tensor&, const at::Tensor&) { return true; });
  tracked.impl("_thnn_fused_lstm_cell", lstm_cell).impl("_thnn_fused_gru_cell", gru_cell);
  static torch::Library uncast(torch::Library::IMPL, "_", c10::DispatchKey::AutocastPrivateUse1, __FILE__, __LINE__);
  static torch::Library cast(torch::Library::IMPL, "aten", c10::DispatchKey::AutocastPrivateUse1, __FILE__, __LINE__);
  uncast.fallback(torch::CppFunction::makeFallthrough());
  register_autocast(cast);

  kernels::gpu::set_launcher(kType, {launch_kernel, launch_program});
  static SimulatedGpu gpu(share);
  Accelerator::install(&gpu);
  installed = true;
}

bool gpu_is_simulated() { return installed; }
int64_t waits_for_simulated_gpu() { return waits; }
int64_t bytes_sent_to_simulated_gpu() { return bytes_sent; }
void count_work_on_simulated_gpu(bool is_counted) { work = {is_counted}; }
int64_t launches_on_simulated_gpu() { return work.launches; }
int64_t bytes_moved_on_simulated_gpu() { return work.bytes; }
int64_t casts_on_simulated_gpu(const void* memory) { return casts[memory]; }

}  // namespace pipewright::testing

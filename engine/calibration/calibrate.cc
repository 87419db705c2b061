#include "engine/calibration/calibrate.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <absl/strings/str_cat.h>

#include "engine/device/meters.h"
#include "engine/planning/calibration.h"
#include "engine/planning/step_trace.h"
#include "engine/planning/trace.h"
#include "engine/step/plan_request.h"
#include "proto/config.h"
#include "proto/files.h"
#include "tensors/stand_ins.h"

namespace pipewright {
namespace {

using proto::Hardware;
using Shapes = std::vector<std::vector<int64_t>>;

// A probe is a function of tensors of these shapes, all of which get gradients.
struct Probe {
  Shapes shapes;
  std::function<at::Tensor(std::span<const at::Tensor>)> function;
};

// A slice gives an activation, which a weight is not, and costs next to nothing.
at::Tensor activation(const at::Tensor& parameter) { return parameter.narrow(0, 0, parameter.size(0)); }

Probe product(int64_t side) {
  return {{{side, side}, {side, side}}, [](auto given) { return at::linear(activation(given[0]), given[1]); }};
}

// The heads lie side by side in memory, as projections leave them.
Probe attention(int64_t tokens, int64_t keys, int64_t width) {
  return {Shapes(3, {std::max<int64_t>(tokens / keys, 1), keys, 8, width}), [](auto given) {
            const auto heads = [&](int index) { return given[index].transpose(1, 2); };
            return at::scaled_dot_product_attention(heads(0), heads(1), heads(2), {}, 0, /*is_causal=*/true);
          }};
}

Probe convolution(int64_t images, int64_t channels) {
  const int64_t side = 2048 / channels;
  return {{{images, side, side, channels}, {channels, channels, 3, 3}},
          [](auto given) { return at::conv2d(given[0].permute({0, 3, 1, 2}), given[1], {}, 1, 1); }};
}

// This is all traffic, and the next mostly work on what has been loaded.
Probe gate(int64_t rows) {
  return {Shapes(2, {rows, 1024}), [](auto given) { return activation(given[0]) * activation(given[1]); }};
}

Probe norm_and_activation(int64_t rows) {
  return {{{rows, 1024}}, [](auto given) { return at::gelu(at::layer_norm(activation(given[0]), {1024})); }};
}

// The totals cover an operator's forward and backward.
struct Totals {
  proto::Trace::Task work;
  double seconds;
  int tasks = 0;

  explicit Totals(const proto::Trace::Operator& op)
      : seconds(op.forward_seconds() + op.backward_input_seconds() + op.backward_weight_seconds()) {
    for (const auto* phase : {&op.forward_tasks(), &op.backward_input_tasks(), &op.backward_weight_tasks()}) {
      for (const proto::Trace::Task& task : *phase) {
        if (tasks++ == 0) {
          work = task;
          continue;
        }
        work.set_flops(work.flops() + task.flops());
        work.set_bytes(work.bytes() + task.bytes());
        work.set_elements(work.elements() + task.elements());
      }
    }
  }
};

class Calibrator {
 public:
  Calibrator(std::shared_ptr<Job> job, proto::Config resolved) : mesh_(std::move(job), std::move(resolved)) {}

  Hardware run() {
    describe();
    measure_host();
    measure_memory();
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf}) measure_arithmetic(dtype);
    measure_network();
    return hardware_;
  }

 private:
  bool on_gpu() const { return hardware_.device() == proto::Config::GPU; }

  // What is not measured stays as the built-in profile has it.
  void describe() {
    hardware_ = mesh_.device().hardware();
    hardware_.set_format(proto::kHardwareFormat);
    if (!on_gpu()) hardware_.set_name(absl::StrCat("a CPU with ", at::get_num_threads(), " threads for each rank"));
    if (!on_gpu() && at::get_num_threads() == 1) hardware_.set_name("a CPU with one thread for each rank");
    hardware_.set_source("measured by `pipewright calibrate`");
    hardware_.set_memory(absl::StrCat(mesh_.device().cluster().memory_bytes >> 20, "MiB"));
    hardware_.set_ranks_per_machine(mesh_.job().most_ranks_on_a_machine());
    hardware_.clear_rates();
  }

  void measure_host() {
    const Totals tiny = time({product(8)}, at::kFloat).front();
    hardware_.set_launch_seconds(tiny.seconds / tiny.tasks);
  }

  void measure_memory() {
    const int64_t rows = on_gpu() ? 1 << 16 : 1 << 10;
    const Totals traffic = time({gate(rows)}, at::kFloat).front();
    hardware_.set_memory_bytes_per_second(traffic.work.bytes() / working_seconds(traffic));
    hardware_.set_update_bytes_per_second(1 / measure_update(int64_t{1} << 30, mesh_.device().get()));
    if (on_gpu()) return;
    const Totals dense = time({norm_and_activation(rows)}, at::kFloat).front();
    const double beyond = working_seconds(dense) - dense.work.bytes() / hardware_.memory_bytes_per_second();
    hardware_.set_elements_per_second(beyond > 0 ? dense.work.elements() / beyond : 0);
  }

  // Sizes rise until a product takes long, which it soon does in a dtype that the processor only emulates.
  void measure_arithmetic(at::ScalarType dtype) {
    constexpr double kLongSeconds = 0.03;
    double best = 0;
    for (int64_t side = 32; side <= 8192; side *= 4) {
      const std::vector<Totals> timed = time({product(side), product(2 * side)}, dtype);
      for (const Totals& totals : timed) best = std::max(best, add_rate(totals));
      if (slowest(timed.back().seconds) > kLongSeconds) break;
    }
    const bool has_peak = std::ranges::count(hardware_.peaks(), dtype_of(dtype), &Hardware::Peak::dtype) > 0;
    if (!has_peak) {
      Hardware::Peak& peak = *hardware_.add_peaks();
      peak.set_dtype(dtype_of(dtype));
      peak.set_flops_per_second(best);
    }
    if (!on_gpu() && dtype != at::kFloat) return;
    std::vector<Probe> probes;
    for (int64_t keys = 64; keys <= (on_gpu() ? 4096 : 1024); keys *= 4)
      probes.push_back(on_gpu() ? attention(1 << 15, keys, 128) : attention(512, keys, 64));
    for (int64_t channels = 32; channels <= 256; channels *= 2)
      probes.push_back(convolution(on_gpu() ? 256 : 4, channels));
    for (const Totals& totals : time(probes, dtype)) add_rate(totals);
  }

  void measure_network() {
    proto::Trace links;
    mesh_.job().abort_on_error([&] { measure_links(mesh_.job(), mesh_.device(), links); });
    if (links.has_within_machine()) *hardware_.mutable_within_machine() = links.within_machine();
    if (links.has_between_machines()) *hardware_.mutable_between_machines() = links.between_machines();
    if (links.has_between_machines()) return;
    absl::StrAppend(hardware_.mutable_source(), ", but for the links",
                    links.has_within_machine() ? " between machines" : "");
  }

  double add_rate(const Totals& totals) {
    Hardware::Rate& rate = *hardware_.add_rates();
    rate.set_arithmetic(totals.work.arithmetic());
    rate.set_dtype(totals.work.dtype());
    rate.set_size(std::round(totals.work.size()));
    rate.set_flops_per_second(std::round(totals.work.flops() / working_seconds(totals)));
    return rate.flops_per_second();
  }

  double working_seconds(const Totals& totals) const {
    const double launching = on_gpu() ? 0 : totals.tasks * hardware_.launch_seconds();
    return std::max(totals.seconds - launching, totals.seconds / 4);
  }

  // All ranks must take the same turns.
  double slowest(double seconds) const {
    const at::Tensor all = at::empty({mesh_.job().size(), 1}, at::kDouble);
    mesh_.job().abort_on_error([&] { mesh_.job().world().all_gather(all, at::full({1}, seconds, at::kDouble))(); });
    return all.max().item<double>();
  }

  // Returns the totals of each probe's main operator, which is the one with arithmetic, or else with the most traffic.
  std::vector<Totals> time(std::span<const Probe> probes, at::ScalarType dtype) {
    const auto module = std::make_shared<torch::nn::Module>();
    std::vector<std::vector<at::Tensor>> inputs;
    for (int number = 0; const Probe& probe : probes) {
      inputs.emplace_back();
      for (const std::vector<int64_t>& shape : probe.shapes)
        inputs.back().push_back(
            module->register_parameter(absl::StrCat(number++), at::empty(shape, at::dtype(dtype).device(at::kMeta))));
    }
    const auto step = [&](const at::Tensor& /*batch*/) {
      at::Tensor loss = at::zeros({});
      // No row program takes in a running sum, so the loss stays out of what is timed.
      for (size_t i = 0; i < probes.size(); ++i)
        loss = loss + probes[i].function(inputs[i]).select(0, 0).cumsum(0).sum();
      return loss;
    };
    const proto::Trace trace = timed_trace(module, step);
    std::vector<Totals> found(trace.operators().begin(), trace.operators().end());
    const Totals largest = std::ranges::max(found, {}, [](const Totals& totals) { return totals.work.bytes(); });
    std::erase_if(found, [](const Totals& totals) { return totals.work.flops() == 0; });
    if (found.empty()) found.push_back(largest);
    ABSL_CHECK_EQ(found.size(), probes.size());
    for (Totals& totals : found) totals.seconds = slowest(totals.seconds);
    return found;
  }
  std::vector<Totals> time(std::initializer_list<Probe> probes, at::ScalarType dtype) {
    return time(std::span(probes), dtype);
  }

  template <class Step>
  proto::Trace timed_trace(const std::shared_ptr<torch::nn::Module>& module, Step& step) {
    const CallScope scope;
    const StandIns stand_ins(*module);
    ParameterStore store(mesh_, module, std::make_shared<ModelTensors>(*module));
    const at::Tensor batch = at::zeros({1});
    const detail::BindBatch bind = detail::binder(batch, step);
    ShapeInference shapes;
    LossDeriver deriver;
    Compiler compiler(mesh_.config());
    StepContext context(store.tensors(), shapes, /*training=*/true);
    const RecordedStep recorded =
        record_step(store, compiler, deriver, context, scope, {mesh_.claim(Call::kPrepare), mesh_.seed(), bind, 1});
    const Optimizers none;
    const PlanRequest request =
        plan_request(*store.tensors(), recorded, total_over_replicas(store, recorded, {}), none, compiler);
    const Subject subject{*recorded.microbatches.front().graph};
    return mesh_.job().abort_on_error([&] {
      return trace_of(request, subject,
                      {mesh_.config(), mesh_.device().hardware(), mesh_.device().get(), /*is_timed=*/true});
    });
  }

  Mesh mesh_;
  Hardware hardware_;
};

}  // namespace

Hardware calibrate(const std::shared_ptr<Job>& job, const proto::Config& config) {
  proto::Config resolved;
  if (config.has_device()) resolved.set_device(config.device());
  resolved.set_skip_rewrites(kDeadRows);  // The loss of a probe reads only one of its rows.
  resolved = proto::resolve(resolved, job->size());
  choose_devices(resolved);
  return Calibrator(job, std::move(resolved)).run();
}

}  // namespace pipewright

#include "pipewright/trace.h"

#include <absl/strings/str_cat.h>

#include "engine/parameters/optimizer_step.h"
#include "engine/step/surveyor.h"
#include "proto/config.h"
#include "proto/files.h"
#include "proto/limits.h"
#include "proto/profiles.h"
#include "tensors/stand_ins.h"

namespace pipewright {
namespace {

void check_request(const proto::Config& config, const TraceOptions& options) {
  if (config.trace_execution_times())
    throw Error(
        "config: trace runs nothing, so it cannot honour trace_execution_times. Name a profile in `hardware` instead.");
  for (const torch::optim::Optimizer& optimizer : options.optimizers) check_optimizer(optimizer);
  if (!options.ranks) return;
  if (*options.ranks < 1 || *options.ranks > proto::kLargestJob)
    throw Error(absl::StrCat("trace takes from 1 to ", proto::kLargestJob, " ranks, not ", *options.ranks, "."));
  proto::Config open = config;
  open.clear_plan_file();
  open.set_layout(proto::Config::Layout::AUTO);
  proto::resolve(open, *options.ranks);  // It throws if no layout of these ranks keeps the config.
}

// Sets the config's device to that of the profile.
proto::Hardware hardware_for(proto::Config& config) {
  const bool wants_gpu = config.device() == proto::Config::GPU;
  proto::Hardware hardware =
      named_hardware(config).value_or(wants_gpu ? proto::hardware_of_gpu("a GPU") : proto::nominal_core());
  config.set_device(hardware.device());
  config.clear_hardware();
  return hardware;
}

}  // namespace

Trace::Trace(const proto::Trace& message) : message_(std::make_shared<proto::Trace>(message)) {}

void Trace::save(const std::filesystem::path& file) const { proto::save(*message_, file); }

Trace detail::trace(std::shared_ptr<torch::nn::Module> module, const BindBatch& bind, const Config& config,
                    const TraceOptions& options) {
  const CallScope scope;
  if (module == nullptr) throw Error("trace was given a null module.");
  proto::Config given = config.message();
  check_request(given, options);
  const proto::Hardware hardware = hardware_for(given);

  // This process records as a job of one rank on the CPU, and compiles for the device of the profile.
  proto::Config alone = proto::recording_settings(given);
  alone.set_recompute(given.recompute());
  alone = proto::resolve(alone, 1);
  Compiler compiler(alone);
  alone.set_device(proto::Config::CPU);
  Mesh mesh(std::make_shared<Job>(std::nullopt), alone);

  const StandIns stand_ins(*module);
  auto tensors = std::make_shared<ModelTensors>(*module);
  if (!tensors->device().is_cpu())
    throw Error(
        "trace takes a module on the CPU or the meta device. To trace for a GPU, name it in the config's `hardware`.");
  ParameterStore store(mesh, std::move(module), std::move(tensors));
  const StepRequest step{mesh.claim(Call::kPrepare), mesh.seed(), bind, 1, false, options.loss};
  const std::optional<proto::Trace> trace =
      survey(store, compiler, scope, {step, given, hardware, options.ranks, options.optimizers});
  if (!trace) throw Error("trace was given no rows. Pass the whole batch of a step.");
  return Trace(*trace);
}

}  // namespace pipewright

#include "partitioner/prices.h"

#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "proto/profiles.h"

namespace pipewright {
namespace {

using proto::Hardware;
using proto::Trace;

// The rate is linear in the logarithm of the size, and constant beyond the sizes that are listed.
std::optional<double> listed_rate(const Hardware& hardware, Hardware::Arithmetic arithmetic, Hardware::Dtype dtype,
                                  double size) {
  const Hardware::Rate* below = nullptr;
  const Hardware::Rate* above = nullptr;
  for (const Hardware::Rate& rate : hardware.rates()) {
    if (rate.arithmetic() != arithmetic || rate.dtype() != dtype) continue;
    if (rate.size() <= size && (below == nullptr || rate.size() > below->size())) below = &rate;
    if (rate.size() > size && (above == nullptr || rate.size() < above->size())) above = &rate;
  }
  if (below == nullptr) return above != nullptr ? std::optional(above->flops_per_second()) : std::nullopt;
  if (above == nullptr) return below->flops_per_second();
  const double start = std::log1p(below->size());
  return std::lerp(below->flops_per_second(), above->flops_per_second(),
                   (std::log1p(size) - start) / (std::log1p(above->size()) - start));
}

double seconds_of_all(const Hardware& hardware, const google::protobuf::RepeatedPtrField<Trace::Task>& tasks) {
  double seconds = 0;
  for (const Trace::Task& task : tasks) seconds += seconds_of(hardware, task);
  return seconds;
}

void forget_times(Trace& trace) {
  for (Trace::Operator& op : *trace.mutable_operators()) op.clear_forward_seconds();
  for (Trace::Parameter& parameter : *trace.mutable_parameters()) parameter.clear_update_seconds();
  trace.clear_is_timed();
  trace.clear_within_machine();
  trace.clear_between_machines();
}

}  // namespace

double flops_per_second(const Hardware& hardware, const Trace::Task& task) {
  for (const Hardware::Dtype dtype : {task.dtype(), Hardware::FP32}) {
    for (const Hardware::Arithmetic arithmetic : {task.arithmetic(), Hardware::MATMUL}) {
      if (const std::optional<double> rate = listed_rate(hardware, arithmetic, dtype, task.size())) return *rate;
    }
  }
  ABSL_CHECK(false) << "the profile has not been validated";
}

double seconds_of(const Hardware& hardware, const Trace::Task& task) {
  double work = task.bytes() / hardware.memory_bytes_per_second();
  if (task.flops() > 0) work = std::max(work, task.flops() / flops_per_second(hardware, task));
  if (hardware.elements_per_second() > 0) work += task.elements() / hardware.elements_per_second();
  return hardware.device() == proto::Config::GPU ? std::max(hardware.launch_seconds(), work)
                                                 : hardware.launch_seconds() + work;
}

void price_unmeasured(Trace& trace, const Hardware& hardware) {
  for (Trace::Operator& op : *trace.mutable_operators()) {
    if (op.forward_seconds() > 0) continue;
    op.set_forward_seconds(seconds_of_all(hardware, op.forward_tasks()));
    op.set_backward_input_seconds(seconds_of_all(hardware, op.backward_input_tasks()));
    op.set_backward_weight_seconds(seconds_of_all(hardware, op.backward_weight_tasks()));
  }
  const double rate = hardware.update_bytes_per_second() > 0 ? hardware.update_bytes_per_second()
                                                             : hardware.memory_bytes_per_second() / 2;
  for (Trace::Parameter& parameter : *trace.mutable_parameters()) {
    if (parameter.update_seconds() > 0 || parameter.update_bytes() == 0) continue;
    parameter.set_update_seconds(hardware.launch_seconds() + static_cast<double>(parameter.update_bytes()) / rate);
  }
  trace.set_record_seconds(hardware.record_seconds() * static_cast<double>(trace.recorded_operators()));
}

void price(Trace& trace, const Hardware& hardware) {
  forget_times(trace);
  price_unmeasured(trace, hardware);
  for (Trace& alternative : *trace.mutable_alternatives()) {
    forget_times(alternative);
    price_unmeasured(alternative, hardware);
  }
  *trace.mutable_hardware() = hardware;
}

const Hardware& hardware_of(const Trace& trace) {
  return trace.has_hardware() ? trace.hardware() : proto::nominal_core();
}

std::string describe_rates(const Trace& trace) {
  if (!trace.has_hardware()) return "";
  if (trace.is_timed()) return "The operators, the links and the update were timed when the step was recorded.";
  const Hardware& hardware = trace.hardware();
  return absl::StrCat("The rates are those of ", hardware.name(), hardware.source().empty() ? "" : " (",
                      hardware.source(), hardware.source().empty() ? "." : ").");
}

}  // namespace pipewright

#include "partitioner/pins.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <string_view>
#include <utility>

#include "partitioner/dataflow.h"
#include "partitioner/names.h"
#include "pipewright/error.h"

namespace pipewright {

Pins::Pins(const proto::Trace& trace, const proto::Config& resolved)
    : trace_(trace), config_(resolved), parameters_(trace.parameters_size()), operators_(trace.operators_size()) {
  if (resolved.assign().empty()) return;
  pin_parameters();
  pin_operators();
}

void Pins::pin_parameters() {
  absl::flat_hash_map<std::string_view, const Pin*> pins;
  for (const Pin& pin : config_.assign()) {
    ABSL_CHECK(0 <= pin.partition() && pin.partition() < config_.partitions()) << "the config is not resolved";
    pins[pin.module()] = &pin;
  }

  absl::flat_hash_set<std::string_view> matched;
  for (int parameter = 0; parameter < trace_.parameters_size(); ++parameter) {
    auto& [lowest, highest] = parameters_[parameter];
    for (const std::string& name : trace_.parameters(parameter).names()) {
      const Pin* pin = nullptr;
      for (const std::string_view path : paths_above(name)) {
        const auto found = pins.find(path);
        if (found == pins.end()) continue;
        matched.insert(path);
        if (!pin) pin = found->second;
      }
      if (pin && (!lowest || pin->partition() < lowest->partition())) lowest = pin;
      if (pin && (!highest || pin->partition() > highest->partition())) highest = pin;
    }
  }

  for (const Pin& pin : config_.assign()) {
    if (matched.contains(pin.module())) continue;
    const std::optional<std::string> nearest = nearest_path(trace_, pin.module());
    throw Error(absl::StrFormat("assign: the model has no parameter at or below \"%s\". %s", pin.module(),
                                nearest ? absl::StrCat("Did you mean \"", *nearest, "\"?")
                                        : "Name a module that has parameters, as named_modules() does."));
  }
}

void Pins::pin_operators() {
  std::vector<int> first_user(trace_.parameters_size(), -1);
  std::vector<int> last_user(trace_.parameters_size(), -1);
  for (int op = 0; op < trace_.operators_size(); ++op) {
    for (const proto::Trace::Use& use : trace_.operators(op).uses()) {
      if (std::exchange(last_user[use.parameter()], op) < 0) first_user[use.parameter()] = op;
    }
  }
  for (int parameter = 0; parameter < trace_.parameters_size(); ++parameter) {
    const auto [lowest, highest] = parameters_[parameter];
    if (!lowest || first_user[parameter] < 0) continue;
    pin_operator(first_user[parameter], lowest);
    if (highest != lowest && last_user[parameter] != first_user[parameter]) pin_operator(last_user[parameter], highest);
  }
}

void Pins::pin_operator(int op, const Pin* pin) {
  const Pin* other = std::exchange(operators_[op], pin);
  if (!other || other->partition() == pin->partition()) return;
  throw Error(absl::StrFormat(
      "assign: \"%s\" is pinned to partition %d and \"%s\" to partition %d, but one operator (%s) uses parameters of "
      "both. Pin them to the same partition.",
      other->module(), other->partition(), pin->module(), pin->partition(), trace_.operators(op).name()));
}

std::optional<int> Pins::of_parameter(int parameter) const {
  if (!parameters_[parameter].lowest) return std::nullopt;
  return parameters_[parameter].lowest->partition();
}

std::optional<int> Pins::of_operator(int op) const {
  if (!operators_[op]) return std::nullopt;
  return operators_[op]->partition();
}

std::vector<int> Pins::earliest(std::vector<int> floors) const {
  std::vector<std::pair<int, int>> own;  // Each pair is a partition and the operator that asks for it.
  for (int op = 0; op < trace_.operators_size(); ++op) own.emplace_back(of_operator(op).value_or(floors[op]), op);
  const std::vector<std::pair<int, int>> inherited = max_over_ancestors(trace_, std::move(own));

  for (int op = 0; op < trace_.operators_size(); ++op) {
    const auto [partition, source] = inherited[op];
    if (const std::optional<int> pin = of_operator(op); pin && *pin < partition) {
      throw Error(absl::StrFormat(
          "assign: %s needs values from %s, but values flow only to later partitions. Pin the first to partition %d or "
          "later, or the second to partition %d or earlier.",
          describe(op, *pin), describe(source, partition), partition, *pin));
    }
    floors[op] = partition;
  }
  return floors;
}

std::vector<int> Pins::latest() const {
  std::vector<int> own;
  for (int op = 0; op < trace_.operators_size(); ++op) {
    own.push_back(of_operator(op).value_or(config_.partitions() - 1));
  }
  return min_over_descendants(trace_, std::move(own));
}

std::string Pins::describe(int op, int partition) const {
  const std::string_view module = module_of(trace_, trace_.operators(op));
  const Pin* pin = operators_[op];
  if (!pin) return absl::StrFormat("\"%s\" (on partition %d, with no pin)", module, partition);
  if (pin->module() == module) return absl::StrFormat("\"%s\" (pinned to partition %d)", module, partition);
  return absl::StrFormat("\"%s\" (pinned to partition %d through \"%s\")", module, partition, pin->module());
}

}  // namespace pipewright

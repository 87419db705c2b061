// Pins works out what the config's `assign` asks of each parameter and operator.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "proto/config.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// A pin covers the parameters below its module, and each name of a parameter takes the most specific pin that covers
// it. The lowest of a parameter's pins fixes its first use and, if they differ, the highest fixes its last.
//
// The object refers to the trace and the config, which must outlive it.
class Pins {
 public:
  // Throws an Error if a pin covers nothing, or if one operator is pinned to two partitions.
  Pins(const proto::Trace& trace, const proto::Config& resolved);

  std::optional<int> of_parameter(int parameter) const;  // Returns the lowest of the parameter's pins.
  std::optional<int> of_operator(int op) const;

  // Returns, for each operator, the earliest partition that the pins and its inputs leave it, if operators without a
  // pin start no earlier than their `floors`. Throws an Error if that is past the operator's own pin.
  std::vector<int> earliest(std::vector<int> floors) const;
  // Returns, for each operator, the latest partition from which it can still feed the pinned operators.
  std::vector<int> latest() const;

  // Describes an operator on `partition` for an error. The text names its module, and any pin that put it there.
  std::string describe(int op, int partition) const;

 private:
  using Pin = proto::Config::Pin;
  struct ParameterPins {
    const Pin* lowest = nullptr;
    const Pin* highest = nullptr;
  };

  void pin_parameters();
  void pin_operators();
  void pin_operator(int op, const Pin* pin);

  const proto::Trace& trace_;
  const proto::Config& config_;
  std::vector<ParameterPins> parameters_;
  std::vector<const Pin*> operators_;
};

}  // namespace pipewright

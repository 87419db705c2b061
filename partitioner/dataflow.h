// These functions make passes along a trace's edges, each in O(operators + inputs).
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "proto/trace.pb.h"

namespace pipewright {

// Takes a value for each operator. Returns, for each, the greatest value among it and all that it depends on.
template <class T>
std::vector<T> max_over_ancestors(const proto::Trace& trace, std::vector<T> operators) {
  std::vector<std::optional<T>> values(trace.values_size());
  for (int op = 0; op < trace.operators_size(); ++op) {
    T& own = operators[op];
    for (const int input : trace.operators(op).inputs()) own = std::max(own, values[input].value_or(own));
    for (const int output : trace.operators(op).outputs()) values[output] = own;
  }
  return operators;
}

// Returns, for each operator, the least value among it and all that depend on it.
template <class T>
std::vector<T> min_over_descendants(const proto::Trace& trace, std::vector<T> operators) {
  std::vector<std::optional<T>> values(trace.values_size());
  for (int op = trace.operators_size() - 1; op >= 0; --op) {
    T& own = operators[op];
    for (const int output : trace.operators(op).outputs()) own = std::min(own, values[output].value_or(own));
    for (const int input : trace.operators(op).inputs()) values[input] = std::min(own, values[input].value_or(own));
  }
  return operators;
}

// Returns the anchors, which are the operators that use a parameter, in the order of recording. A plan gives each
// anchor a stage, and the other operators follow their inputs.
inline std::vector<int> anchors_of(const proto::Trace& trace) {
  std::vector<int> anchors;
  for (int op = 0; op < trace.operators_size(); ++op) {
    if (!trace.operators(op).uses().empty()) anchors.push_back(op);
  }
  return anchors;
}

}  // namespace pipewright

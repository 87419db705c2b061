// These rules say what autocast does to each operator, on the CPU and on a GPU.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>

namespace pipewright {

struct Autocast {
  at::ScalarType dtype;  // This is the 16-bit dtype.
  bool on_gpu;           // The rules are CUDA's, and not the CPU's.
};

// This says what happens to an operator's floating-point inputs before it runs. Those in double stay as they are.
enum class Precision : uint8_t {
  kAsGiven,     // Nothing happens to them, though it may to the parts of a composite operator.
  kReduced,     // They are cast to the 16-bit dtype.
  kFull,        // They are cast to fp32.
  kFullResult,  // The argument `dtype` becomes fp32, unless it is given.
  kWidest,      // They are cast to fp32 if any of them is.
  kVaries,      // Only running the operator under LibTorch's autocast tells.
};

Precision precision_on_cpu(const c10::OperatorHandle& op);
Precision precision_on_gpu(const c10::OperatorHandle& op);

}  // namespace pipewright

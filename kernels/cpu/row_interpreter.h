// The CPU runs a row program with no compiler. It takes a block of rows that fits the first-level cache, and runs each
// instruction over the whole block as one vector loop, so the cost of interpreting is spread over a thousand elements.
#pragma once

#include "kernels/rows/launch.h"

namespace pipewright::kernels::cpu {

// Runs the launch's parts from `begin` up to `end`, on this thread.
void interpret(const rows::Launch& launch, int64_t begin, int64_t end);

}  // namespace pipewright::kernels::cpu

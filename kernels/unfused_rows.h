#pragma once

#include "kernels/row_function.h"

namespace pipewright::kernels {

// Runs a row program with one of LibTorch's operators for each instruction, and with the same masks. The inputs that it
// reads have all the axes of the space. An output that sums its rows is [parts, width].
void run_unfused(const rows::Program& program, const RowSpace& space, std::span<const at::Tensor> inputs,
                 std::span<const at::Tensor> outputs, std::span<const uint64_t> seeds);

}  // namespace pipewright::kernels

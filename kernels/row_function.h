// These run row programs on tensors, on the CPU or on a GPU. See rows/program.h.
#pragma once

#include "kernels/rows/derivative.h"
#include "tensors/tensor_type.h"

namespace pipewright::kernels {

// Returns nothing for a dtype that row programs neither load nor store.
std::optional<rows::Dtype> row_dtype(at::ScalarType dtype);
at::ScalarType scalar_type(rows::Dtype dtype);

// A RowSpace has the leading axes that a program runs over, and to which those of its inputs broadcast.
struct RowSpace {
  // The results are laid out in the order of these strides. The last axis is left out of both.
  RowSpace(at::IntArrayRef sizes_with_last, at::IntArrayRef strides_with_last);

  int64_t count() const { return c10::multiply_integers(sizes); }
  // Returns the port for a tensor of this type. One of another dtype is converted to fp32 before a program reads it.
  rows::Port port_for(const TensorType& type) const;

  at::DimVector sizes;
  at::DimVector strides;  // These count rows.
  at::Tensor is_live;     // If this is defined, it has a flag for each row, and the rows without one may be skipped.
};

// Returns the program's outputs. An input that it does not read may be undefined, and the others may have any strides.
// Rows that are skipped get the filler.
Tensors run_rows(const rows::Program& program, const RowSpace& space, std::span<const at::Tensor> inputs,
                 std::span<const uint64_t> seeds, at::Device device, float filler = 0);

struct RowFunction {
  rows::Program forward;
  rows::Derivative derivative;
};

// A RowCall is one use of a function, which must outlive it.
class RowCall {
 public:
  RowCall(const RowFunction& function, RowSpace space, std::vector<uint64_t> seeds = {})
      : function_(function), space_(std::move(space)), seeds_(std::move(seeds)) {}

  // Returns the outputs, and keeps what the backward reads.
  Tensors forward(std::span<const at::Tensor> inputs);
  // Takes a gradient for each output, and returns one for each input. Those that the derivative lacks are undefined.
  Tensors backward(std::span<const at::Tensor> gradients) const;

 private:
  const RowFunction& function_;
  RowSpace space_;
  std::vector<uint64_t> seeds_;
  at::Device device_ = at::kCPU;
  std::vector<at::DimVector> input_sizes_;
  Tensors kept_;
};

}  // namespace pipewright::kernels

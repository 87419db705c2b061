// These functions are the vector loops of the CPU kernels. Each runs on one thread, over contiguous floats of any count
// and alignment, with the widest instructions that the processor has. A pointer that is marked optional may be null.
#pragma once

#include <cstdint>

#include "kernels/cpu/dropout.h"

namespace pipewright::kernels::cpu {

// Applies dropout to `x`, which starts at that column of that row.
void drop(const Dropout& dropout, int64_t row, int64_t column, float* x, int64_t n);

// Channels describes a batch norm, y = (x - mean) * scale + shift and perhaps a ReLU, of rows that each hold one number
// for every channel.
struct Channels {
  int64_t count;
  const float* mean;
  const float* scale;
  const float* shift;
  bool relu;
};
// These two add to a sum for each column. The first adds x, and the second adds (x - mean)^2.
void sum_columns(const float* x, int64_t rows, int64_t columns, float* sums);
void sum_squared_deviations(const float* x, const float* mean, int64_t rows, int64_t columns, float* sums);
void scale_channels(const Channels& channels, const float* x, int64_t rows, float* y);
// Let g be dy, with zeros where the ReLU gave zero. This adds the sums of g to `plain`, and those of g * (x - mean) to
// `weighted`.
void sum_channel_gradients(const Channels& channels, const float* x, const float* dy, int64_t rows, float* plain,
                           float* weighted);
// Computes dx = (g - offset - (x - mean) * slope) * scale.
void scale_channels_backward(const Channels& channels, const float* offset, const float* slope, const float* x,
                             const float* dy, int64_t rows, float* dx);

float largest(const float* x, int64_t n);
// Turns scores into softmax(scores * scale + mask). The mask is optional. A row that is all -inf turns into zeros.
void softmax(float* scores, float scale, const float* mask, int64_t n);
// Turns the gradient of a softmax into that of its scores.
void softmax_backward(const float* weights, float* gradient, float scale, int64_t n);
// Returns the cross-entropy of `logits` against `label`, and turns them into its gradient.
float cross_entropy(float* logits, int64_t label, int64_t n);

// `from` has `rows` rows of `columns`, and `to` gets its transpose. Each has its own distance between rows.
void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows, int64_t columns);

}  // namespace pipewright::kernels::cpu

// Random losses, as data that can be printed and made smaller.
#pragma once

#include <random>
#include <span>
#include <string>
#include <vector>

#include "tests/engine/twins.h"

namespace pipewright::testing {

// A piece reduces one tensor to a number, and joins that to the loss so far.
struct LossPiece {
  int operand;  // It counts back from the latest tensor, and wraps.
  int reduction;
  int join;
};

std::vector<LossPiece> random_loss(std::mt19937_64& random);
// The tensors are [rows, width]. The batch has "x", the labels "y", and a "mask" of that shape that keeps something.
at::Tensor compute_loss(std::span<const LossPiece> pieces, std::span<const at::Tensor> tensors,
                        const at::Tensor& parameter, const Batch& batch);

bool mixes_rows(const LossPiece& piece);
std::string describe(const LossPiece& piece);

}  // namespace pipewright::testing

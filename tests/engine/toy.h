// A small model for tests that write their own forward.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/engine/twins.h"

namespace pipewright::testing {

inline constexpr int64_t kWidth = 6;

// Layers l0 to l3 map [..., kWidth] to the same.
struct Toy : torch::nn::Module {
  Toy();

  at::Tensor layer(int index, const at::Tensor& x) { return layers[index]->forward(x); }
  // Layers [begin, end), each followed by tanh.
  at::Tensor through(int begin, int end, at::Tensor x);

  std::vector<torch::nn::Linear> layers;
  at::Tensor total;  // a buffer of kWidth zeros
  at::Tensor count;  // a buffer of one zero
  at::Tensor kept;   // not registered
};

using ToyLoss = std::function<at::Tensor(Toy&, const Batch&)>;

std::function<Subject()> toy(ToyLoss loss);
// All four layers, then cross-entropy against "y".
at::Tensor toy_loss(Toy& net, const Batch& batch);
// "x" is [rows, kWidth], and "y" holds a class for each row.
Batch toy_batch(int64_t rows, int seed = 0);
// Pins that spread the four layers evenly over this job's ranks, as one pipeline.
std::string one_layer_each(const std::string& more);

// Two steps and updates with this loss equal the plain model's: in each layout with the planner's cuts, and with a cut
// before every layer.
void expect_trains_as_plain(const ToyLoss& loss, const std::string& config = "microbatches=3");

}  // namespace pipewright::testing

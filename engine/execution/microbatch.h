#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/execution/program.h"
#include "tracer/recording.h"

namespace pipewright {

// A recording, ready to run. Those whose graphs have the same structure share a program.
struct Microbatch {
  std::shared_ptr<Program> program;
  std::vector<at::Tensor> known;
  RandomKey random;
  std::vector<LossTerm> terms;
  std::vector<double> pool_weights;
};

// What running a step's microbatches leaves on one rank.
struct StepProducts {
  struct Loss {
    int pool;
    double factor;  // its coefficient times its weight
    at::Tensor value;
  };
  // The terms that were computed here. Reading one waits for the device, so that is left until the end.
  std::vector<Loss> losses;
  // By microbatch: the outputs that were computed here.
  std::vector<std::map<std::string, at::Tensor>> outputs;
  // By buffer. Starts as the buffers before the step; right, after it, on the rank that owns each.
  std::map<int, at::Tensor> states;
};

}  // namespace pipewright

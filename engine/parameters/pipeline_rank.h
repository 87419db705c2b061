#pragma once

#include "engine/parameters/parts.h"
#include "engine/parameters/weight_copies.h"
#include "engine/transport/group.h"
#include "partitioner/placement.h"
#include "tensors/model_tensors.h"

namespace pipewright {

// A PipelineRank is one rank's part of a model, as the runtime needs it. Its rank in either group is its partition.
struct PipelineRank {
  const ModelTensors& model;
  const Placement& placement;
  Group& pipeline;
  at::Device device;
  Group& links;  // This group has the same ranks as `pipeline`, but takes tensors on `device`.
  WeightCopies& copies;
  const Mesh& mesh;
  const Parts& parts;
};

}  // namespace pipewright

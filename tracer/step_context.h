#pragma once

#include <memory>

#include "tensors/model_tensors.h"
#include "tracer/buffer_journal.h"
#include "tracer/shape_inference.h"
#include "tracer/snapshots.h"

namespace pipewright {

// The recordings of one step's microbatches share a StepContext.
struct StepContext {
  StepContext(const std::shared_ptr<const ModelTensors>& model, ShapeInference& shapes, bool training)
      : model(model), shapes(shapes), training(training), buffers(*model) {}

  std::shared_ptr<const ModelTensors> model;
  ShapeInference& shapes;
  bool training;
  at::Device device = at::kCPU;  // The stages run here.
  // If this is set, autocast follows a GPU's rules even if `device` is the CPU.
  bool is_for_gpu = false;
  // This lifts the limit on operators, as `run` needs: generation takes any number of them.
  bool is_unbounded = false;
  bool has_replicas = false;
  // This is set if the loss is a function of the outputs; see StepOptions::loss.
  bool trains_outputs = false;
  BufferJournal buffers;
  Snapshots snapshots;
};

}  // namespace pipewright

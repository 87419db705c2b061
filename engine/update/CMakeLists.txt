pipewright_folder(TORCH
  SOURCES clipping.cc gradient_buckets.cc optimizer_state.cc optimizer_step.cc
  USES engine/transport partitioner tracer)

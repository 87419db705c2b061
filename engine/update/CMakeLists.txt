pipewright_folder(TORCH
  SOURCES clipping.cc gradient_buckets.cc loss_scale.cc optimizer_state.cc optimizer_step.cc shares.cc
  USES engine/transport partitioner tracer)

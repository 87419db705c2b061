pipewright_folder(PCH torch
  SOURCES
    clipping.cc gradient_buckets.cc gradient_pass.cc gradient_sample.cc loss_scale.cc optimizer_state.cc
    optimizer_step.cc shares.cc
  USES engine/device engine/transport kernels/tasks partitioner tracer)

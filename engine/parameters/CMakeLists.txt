pipewright_folder(PCH torch
  SOURCES
    construction.cc gathers.cc gradient_buckets.cc gradient_norm.cc gradient_sample.cc loss_scale.cc offloaded_step.cc
    optimizer_reach.cc optimizer_shards.cc optimizer_state.cc optimizer_step.cc parameter_hooks.cc parameter_norms.cc
    parameter_store.cc parts.cc relocation.cc remote_gradients.cc same_module.cc scale_and_square.cc shard_exchange.cc
    sparse_rows.cc tape.cc updater.cc weight_copies.cc
  USES engine/device engine/memory engine/transport ir kernels/gpu launcher partitioner proto tensors tracer)

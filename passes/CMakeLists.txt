pipewright_folder(PCH torch
  SOURCES
    activation_rules.cc fusion.cc gpu_rules.cc image_rules.cc linear_rules.cc liveness.cc matcher.cc parameter_casts.cc
    pipeline.cc row_rules.cc synchronized_norms.cc
  USES ir kernels kernels/cpu kernels/gpu proto)

pipewright_folder(PCH torch
  SOURCES
    attention_rules.cc exchanges.cc fusion.cc image_rules.cc linear.cc liveness.cc matcher.cc parameter_casts.cc
    pipeline.cc projections.cc row_lowering.cc row_programs.cc split_choice.cc split_flow.cc synchronized_norms.cc
    tensor_parallel.cc vocabulary_rules.cc
  USES ir kernels kernels/gpu kernels/rows proto tracer)

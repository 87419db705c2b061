pipewright_folder(PCH torch
  SOURCES
    activation_rules.cc gpu_rules.cc image_rules.cc kernel.cc liveness.cc matcher.cc product_rules.cc rewriter.cc
    row_rules.cc
  USES kernels kernels/cpu kernels/tasks proto tracer)

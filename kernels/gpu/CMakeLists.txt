pipewright_folder(PCH torch
  SOURCES cuda_source.cc fusions.cc kernel_cache.cc launcher.cc
  USES kernels/cpu kernels/rows tensors)

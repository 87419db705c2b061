add_subdirectory(rows)
add_subdirectory(cpu)
add_subdirectory(gpu)
if(PIPEWRIGHT_CUDA)
  add_subdirectory(cuda)
endif()

pipewright_folder(PCH torch
  SOURCES
    attention.cc batch_norm.cc convolution.cc cross_entropy.cc gpu_attention.cc gpu_checks.cc matmul.cc row_function.cc
    unfused_rows.cc
  USES kernels/cpu kernels/gpu kernels/rows tensors
  LINKS DNNL::dnnl)

add_subdirectory(cpu)
add_subdirectory(gpu)
if(PIPEWRIGHT_CUDA)
  add_subdirectory(cuda)
endif()

pipewright_folder(PCH torch
  SOURCES attention.cc batch_norm.cc convolution.cc cross_entropy.cc elementwise.cc norm.cc matmul.cc
  USES kernels/cpu kernels/gpu
  LINKS DNNL::dnnl)

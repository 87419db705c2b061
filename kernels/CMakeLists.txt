add_subdirectory(cpu)
add_subdirectory(tasks)
if(PIPEWRIGHT_CUDA)
  add_subdirectory(cuda)
endif()

pipewright_folder(PCH torch
  SOURCES attention.cc batch_norm.cc convolution.cc cross_entropy.cc elementwise.cc norm.cc product.cc
  USES kernels/cpu kernels/tasks
  LINKS DNNL::dnnl)

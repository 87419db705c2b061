add_subdirectory(cpu)

pipewright_folder(TORCH
  SOURCES attention.cc batch_norm.cc convolution.cc cross_entropy.cc elementwise.cc norm.cc product.cc
  USES kernels/cpu
  LINKS DNNL::dnnl)

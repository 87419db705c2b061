pipewright_folder(TORCH
  SOURCES accelerator.cc meters.cc rank_device.cc $<IF:$<BOOL:${PIPEWRIGHT_CUDA}>,cuda.cc,no_cuda.cc>
  USES engine/launch engine/memory engine/transport kernels/tasks proto tracer)
if(PIPEWRIGHT_CUDA)
  target_link_libraries(pipewright_engine_device PUBLIC pipewright_kernels_cuda)
endif()

pipewright_folder(PCH torch
  SOURCES
    accelerator.cc gpu_choice.cc mesh.cc meters.cc nccl_settings.cc rank_device.cc
    $<IF:$<BOOL:${PIPEWRIGHT_CUDA}>,cuda.cc,no_cuda.cc>
  USES engine/memory engine/transport kernels kernels/gpu launcher partitioner proto tensors)
if(PIPEWRIGHT_CUDA)
  # It must be LibTorch's own NCCL, which comes with a wheel as another package.
  find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED NO_DEFAULT_PATH
    PATHS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include ${TORCH_INSTALL_PREFIX}/include ${CUDAToolkit_INCLUDE_DIRS})
  target_include_directories(pipewright_engine_device SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(pipewright_engine_device PUBLIC pipewright_kernels_cuda)
endif()

# Without the precompiled header, which is the host compiler's.
add_library(pipewright_kernels_cuda STATIC launch.cu launch_program.cc nvrtc.cc)
target_include_directories(pipewright_kernels_cuda PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(pipewright_kernels_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_libraries(pipewright_kernels_cuda PUBLIC pipewright_kernels_gpu pipewright_abseil torch CUDA::nvrtc)
set_target_properties(pipewright_kernels_cuda PROPERTIES CUDA_STANDARD 20 POSITION_INDEPENDENT_CODE ON)

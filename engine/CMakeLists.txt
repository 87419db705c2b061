set(subfolders memory transport device parameters runtime loss planning step saving calibration)
foreach(subfolder IN LISTS subfolders)
  add_subdirectory(${subfolder})
endforeach()
list(TRANSFORM subfolders PREPEND engine/)

# The files of this folder itself implement the public headers.
pipewright_folder(PCH torch
  SOURCES config.cc distributed_model.cc launch.cc plan.cc slice.cc step_result.cc trace.cc world.cc
  USES ${subfolders} launcher partitioner proto tensors)

# Users link one shared library, so Protobuf and Abseil stay out of their builds.
set(folders engine ${subfolders}
  checkpoint ir kernels kernels/cpu kernels/gpu kernels/rows launcher partitioner passes proto report scheduler tensors
  tracer)
if(PIPEWRIGHT_CUDA)
  list(APPEND folders kernels/cuda)
endif()
string(REPLACE "/" "_" folders "${folders}")
list(TRANSFORM folders REPLACE ".+" "$<TARGET_OBJECTS:pipewright_\\0>")
add_library(pipewright SHARED ${folders})
add_library(pipewright::pipewright ALIAS pipewright)
target_link_libraries(pipewright PUBLIC torch PRIVATE pipewright_abseil absl::crc32c absl::synchronization protobuf::libprotobuf hwy::hwy DNNL::dnnl)
if(PIPEWRIGHT_CUDA)
  target_link_libraries(pipewright PRIVATE CUDA::nvrtc)
endif()
# Bound lazily, it gets far enough under the wrong LibTorch to say so.
target_link_options(pipewright PRIVATE LINKER:-z,lazy)
if(NOT PIPEWRIGHT_SANITIZED)
  target_link_options(pipewright PRIVATE LINKER:--no-undefined)
endif()
# The ABI is not stable, so a program must not load another release. A wheel holds no links, and has its own copy.
if(NOT SKBUILD)
  set_target_properties(pipewright PROPERTIES SOVERSION ${PROJECT_VERSION})
endif()
target_compile_features(pipewright PUBLIC cxx_std_20)
target_include_directories(pipewright PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

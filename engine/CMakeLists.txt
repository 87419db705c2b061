set(subfolders launch memory transport device batch rewrite update execution checkpoint)
foreach(subfolder IN LISTS subfolders)
  add_subdirectory(${subfolder})
endforeach()
list(TRANSFORM subfolders PREPEND engine/)

pipewright_folder(PCH torch
  SOURCES
    checkpoint_writer.cc config.cc distributed_model.cc gathers.cc gradient_sum.cc launch.cc model_core.cc plan.cc
    planning.cc rates.cc recorded_step.cc relocation.cc reporter.cc resuming.cc same_module.cc saved_optimizer.cc
    saving.cc step_result.cc step_totals.cc stepper.cc weights.cc world.cc
  USES ${subfolders} partitioner proto report scheduler tracer)

# Users link one shared library, so Protobuf and Abseil stay out of their builds.
set(folders engine ${subfolders} kernels kernels/cpu kernels/tasks partitioner proto report scheduler tracer)
if(PIPEWRIGHT_CUDA)
  list(APPEND folders kernels/cuda)
endif()
string(REPLACE "/" "_" folders "${folders}")
list(TRANSFORM folders REPLACE ".+" "$<TARGET_OBJECTS:pipewright_\\0>")
add_library(pipewright SHARED ${folders})
add_library(pipewright::pipewright ALIAS pipewright)
target_link_libraries(pipewright PUBLIC torch PRIVATE pipewright_abseil absl::crc32c absl::synchronization protobuf::libprotobuf hwy::hwy DNNL::dnnl)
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

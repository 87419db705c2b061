cmake_minimum_required(VERSION 3.25)
project(pipewright VERSION 0.1.0 LANGUAGES CXX)

option(PIPEWRIGHT_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(PIPEWRIGHT_PYTHON "Build the Python package" OFF)

include(GNUInstallDirs)
include(third_party/dependencies.cmake)
include(cmake/targets.cmake)
include(cmake/sanitizers.cmake)

# From the bottom up: a folder may use only folders above it in this list, and only those that it names.
add_subdirectory(proto)
add_subdirectory(scheduler)
add_subdirectory(partitioner)
add_subdirectory(report)
add_subdirectory(tracer)
add_subdirectory(kernels)
add_subdirectory(engine)
add_subdirectory(models)
add_subdirectory(cli)
if(PIPEWRIGHT_PYTHON)
  add_subdirectory(python)
endif()

if(PIPEWRIGHT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()

include(cmake/install.cmake)

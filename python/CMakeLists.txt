find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_library(TORCH_PYTHON_LIBRARY torch_python HINTS ${TORCH_INSTALL_PREFIX}/lib REQUIRED)

Python_add_library(pipewright_python MODULE WITH_SOABI)
pipewright_configure(pipewright_python PCH torch
  SOURCES bindings/calls.cc bindings/job.cc bindings/model.cc bindings/module.cc bindings/optimizer.cc
    bindings/weight_files.cc
  LINKS pipewright pybind11::headers protobuf::libprotobuf ${TORCH_PYTHON_LIBRARY})
set_source_files_properties(bindings/job.cc PROPERTIES COMPILE_DEFINITIONS PIPEWRIGHT_VERSION="${PROJECT_VERSION}")

# The build folder gets a package that can be imported, with links to the sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/pipewright)
set_target_properties(pipewright_python PROPERTIES
  OUTPUT_NAME _C DEFINE_SYMBOL "" LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
file(CONFIGURE OUTPUT ${package}/libtorch_version.txt CONTENT ${Torch_VERSION})
file(GLOB sources CONFIGURE_DEPENDS pipewright/*)
list(FILTER sources EXCLUDE REGEX "__pycache__$")
foreach(source IN LISTS sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS pipewright_python DESTINATION .)
  install(FILES ${package}/libtorch_version.txt DESTINATION .)
endif()

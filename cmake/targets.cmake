# How a folder becomes a target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# Programs get -fPIC as well, because a precompiled header only serves files compiled with its own flags.
add_library(pipewright_options INTERFACE)
target_compile_options(pipewright_options INTERFACE
  -fPIC -Wall -Wextra -Wno-missing-field-initializers "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
# GCC sees uninitialised values in the small vectors of Abseil and LibTorch, where there are none.
target_compile_options(pipewright_options INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# The kernels are of no use unoptimised, which a project that names no build type would leave them.
target_compile_options(pipewright_options INTERFACE $<$<CONFIG:>:-O2>)
target_include_directories(pipewright_options INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(pipewright_options SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(pipewright_options INTERFACE pipewright_abseil protobuf::libprotobuf)

# pipewright_pch(<name> [<target>...]): precompiles cmake/pch/<name>.h. Whatever uses it also links those targets.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/pch.cc CONTENT "")
function(pipewright_pch name)
  add_library(pipewright_pch_${name} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/generated/pch.cc)
  target_link_libraries(pipewright_pch_${name} PRIVATE pipewright_options PUBLIC ${ARGN})
  target_precompile_headers(pipewright_pch_${name} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/pch/${name}.h)
  set_target_properties(pipewright_pch_${name} PROPERTIES LIBRARIES "${ARGN}")
endfunction()

pipewright_pch(base)
pipewright_pch(torch torch)
pipewright_pch(nn torch)

# Gives `target` the project's flags, and a precompiled header with its libraries.
function(pipewright_configure target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "PCH" "SOURCES;LINKS")
  target_sources(${target} PRIVATE ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE pipewright_options PUBLIC ${arg_LINKS})
  if(arg_PCH)
    get_target_property(libraries pipewright_pch_${arg_PCH} LIBRARIES)
    target_link_libraries(${target} PUBLIC ${libraries})
    target_precompile_headers(${target} REUSE_FROM pipewright_pch_${arg_PCH})
  endif()
endfunction()

# pipewright_program(<target> [PCH <name>] SOURCES <file>... [LINKS <target>...])
function(pipewright_program target)
  add_executable(${target})
  pipewright_configure(${target} ${ARGN})
endfunction()

# pipewright_folder([PCH <name>] SOURCES <file>... [USES <folder>...] [LINKS <target>...])
#
# Makes the current folder a static library: engine/step becomes pipewright_engine_step. Configuring fails if one of
# its files includes a header from a folder that USES does not name.
function(pipewright_folder)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "USES;SOURCES;LINKS")
  cmake_path(RELATIVE_PATH CMAKE_CURRENT_SOURCE_DIR BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE folder)

  file(GLOB files *.h *.cc)
  foreach(file IN LISTS files)
    file(STRINGS ${file} includes REGEX "^#include \"")
    list(TRANSFORM includes REPLACE "^#include \"(.*)/[^/]*\".*" "\\1")
    list(REMOVE_ITEM includes pipewright ${folder} ${arg_USES})
    if(includes)
      message(FATAL_ERROR "${file} includes from ${includes}, which ${folder} may not use")
    endif()
  endforeach()

  string(REPLACE "/" "_" target pipewright_${folder})
  list(TRANSFORM arg_USES REPLACE "/" "_")
  list(TRANSFORM arg_USES PREPEND pipewright_)
  add_library(${target} STATIC)
  target_link_libraries(${target} PUBLIC ${arg_USES})
  pipewright_configure(${target} ${arg_UNPARSED_ARGUMENTS} SOURCES ${arg_SOURCES} LINKS ${arg_LINKS})
endfunction()

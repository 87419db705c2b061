# What a build with -fsanitize=address needs, to run beside libraries and an interpreter that were built without.

if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES -fsanitize=address)
  return()
endif()
set(PIPEWRIGHT_SANITIZED ON)

# Python can load the extension only if the runtime comes first, and so every program shares that one.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so
  OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
cmake_path(GET runtime PARENT_PATH runtime_folder)
add_link_options(-shared-libasan LINKER:-rpath,${runtime_folder})

# Without the C++ library beside it, the runtime would not find the function that throws.
set(sanitizer_preload LD_PRELOAD=${runtime}:${CMAKE_PREFIX_PATH}/lib/libstdc++.so.6)

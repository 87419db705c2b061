pipewright_test(rows_test PCH nn_test
  SOURCES fusing_test.cc host_twin.cc kernel_cache_test.cc random_rows.cc random_rows_test.cc subject.cc
  LINKS pipewright protobuf::libprotobuf ${CMAKE_DL_LIBS})
set_source_files_properties(host_twin.cc PROPERTIES COMPILE_DEFINITIONS PIPEWRIGHT_COMPILER="${CMAKE_CXX_COMPILER}")
if(PIPEWRIGHT_CUDA)
  target_sources(rows_test PRIVATE nvrtc_test.cc)
endif()

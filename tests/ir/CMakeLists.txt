pipewright_test(ir_test PCH nn_test SOURCES axes_test.cc compiler_test.cc LINKS pipewright protobuf::libprotobuf)

pipewright_test(tracer_test PCH nn_test SOURCES tracer_test.cc LINKS pipewright pipewright_models protobuf::libprotobuf)

pipewright_test(tracer_test TORCH SOURCES tracer_test.cc LINKS pipewright pipewright_models protobuf::libprotobuf)

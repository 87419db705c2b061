pipewright_test(config_test SOURCES config_test.cc LINKS pipewright_proto)

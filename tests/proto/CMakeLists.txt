pipewright_test(config_test SOURCES config_test.cc LINKS pipewright_proto)
pipewright_test(files_test SOURCES files_test.cc LINKS pipewright_proto)

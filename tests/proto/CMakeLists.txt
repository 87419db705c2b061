pipewright_test(config_test PCH test SOURCES config_test.cc LINKS pipewright_proto)
pipewright_test(files_test PCH test SOURCES files_test.cc LINKS pipewright_proto)

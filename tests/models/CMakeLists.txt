pipewright_test(models_test PCH nn_test SOURCES models_test.cc LINKS pipewright_models)

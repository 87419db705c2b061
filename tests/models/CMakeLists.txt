pipewright_test(models_test TORCH SOURCES models_test.cc LINKS pipewright_models)

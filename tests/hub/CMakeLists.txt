pipewright_program(hub_fine_tune PCH nn_test SOURCES fine_tune.cc LINKS pipewright pipewright_models)

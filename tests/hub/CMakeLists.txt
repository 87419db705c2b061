pipewright_program(hub_fine_tune TORCH SOURCES fine_tune.cc LINKS pipewright pipewright_models)

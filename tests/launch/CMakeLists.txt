pipewright_program(launch_trainer PCH nn_test SOURCES trainer.cc LINKS pipewright absl::flags absl::flags_parse)

add_library(launch_other_libtorch MODULE other_libtorch.cc)

# What `train` reads and prints. It needs no LibTorch, and is tested on its own.
add_library(pipewright_cli_io STATIC)
pipewright_configure(pipewright_cli_io PCH base SOURCES npy.cc progress.cc token_file.cc token_formats.cc)

# The reading of arguments, and the commands that need no LibTorch.
add_library(pipewright_cli_planning STATIC)
pipewright_configure(pipewright_cli_planning PCH base
  SOURCES command.cc flags.cc plan.cc plan_output.cc plan_source.cc python.cc simulate.cc
  LINKS pipewright_report absl::flags absl::flags_reflection)

pipewright_program(pipewright_command PCH nn
  SOURCES calibrate.cc checkpoint.cc env.cc gpt2_folder.cc launch.cc main.cc train.cc training.cc
  LINKS pipewright pipewright_models pipewright_cli_io pipewright_cli_planning)
set_target_properties(pipewright_command PROPERTIES OUTPUT_NAME pipewright)
set_source_files_properties(env.cc main.cc PROPERTIES COMPILE_DEFINITIONS PIPEWRIGHT_VERSION="${PROJECT_VERSION}")

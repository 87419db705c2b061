pipewright_test(cli_io_test PCH test SOURCES progress_test.cc token_file_test.cc LINKS pipewright_cli_io)

pipewright_test(command_test PCH test
  SOURCES checkpoint_test.cc launch_test.cc plan_test.cc running_command.cc simulate_test.cc train_test.cc
  LINKS nlohmann_json::nlohmann_json)
target_compile_definitions(command_test PRIVATE
  PIPEWRIGHT_COMMAND="$<TARGET_FILE:pipewright_command>" PIPEWRIGHT_FORMATS="${formats}")
add_dependencies(command_test pipewright_command)
set_tests_properties(command_test PROPERTIES COST 200)

pipewright_test(cli_io_test SOURCES progress_test.cc token_file_test.cc LINKS pipewright_cli_io)

pipewright_test(command_test SOURCES launch_test.cc running_command.cc train_test.cc)
target_compile_definitions(command_test PRIVATE PIPEWRIGHT_COMMAND="$<TARGET_FILE:pipewright_command>")
add_dependencies(command_test pipewright_command)
set_tests_properties(command_test PROPERTIES TIMEOUT 300)

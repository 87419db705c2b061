foreach(example carried_state custom_slice quickstart)
  pipewright_program(example_${example} PCH nn SOURCES ${example}.cc LINKS pipewright pipewright_models)
endforeach()

foreach(example quickstart)
  pipewright_program(example_${example} TORCH SOURCES ${example}.cc LINKS pipewright pipewright_models)
endforeach()

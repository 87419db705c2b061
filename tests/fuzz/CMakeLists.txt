# `make fuzz` builds and runs these. Each compiles its parser again, under libFuzzer and the sanitizers.
add_custom_target(fuzzers)
function(pipewright_fuzzer name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  pipewright_program(${name}_fuzzer SOURCES ${name}_fuzzer.cc ${ARGN} LINKS nlohmann_json::nlohmann_json)
  set_target_properties(${name}_fuzzer PROPERTIES EXCLUDE_FROM_ALL ON)
  target_compile_options(${name}_fuzzer PRIVATE -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer,address,undefined)
  add_dependencies(fuzzers ${name}_fuzzer)
endfunction()

pipewright_fuzzer(safetensors engine/checkpoint/safetensors_header.cc)

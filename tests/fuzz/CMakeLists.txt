# `make fuzz` builds and runs these. Each compiles its parser again, under libFuzzer and the sanitizers.
add_custom_target(fuzzers)
function(pipewright_fuzzer name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)
  pipewright_program(${name}_fuzzer SOURCES ${name}_fuzzer.cc ${ARGN} LINKS pipewright_proto)
  set_target_properties(${name}_fuzzer PROPERTIES EXCLUDE_FROM_ALL ON)
  # NDEBUG_SANITIZER keeps Abseil's containers as its library was built.
  target_compile_options(${name}_fuzzer PRIVATE
    -g -DNDEBUG_SANITIZER -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer,address,undefined)
  add_dependencies(fuzzers ${name}_fuzzer)
endfunction()

pipewright_fuzzer(config
  proto/config.cc proto/encoding.cc proto/fields.cc proto/nearest.cc proto/ranges.cc proto/resolve.cc proto/settings.cc
  proto/settings_json.cc proto/settings_text_format.cc proto/units.cc proto/vocabulary.cc)
pipewright_fuzzer(npy cli/npy.cc)
pipewright_fuzzer(safetensors checkpoint/safetensors_header.cc)

pipewright_folder(PCH base
  SOURCES checkpoint.proto config.proto failure.proto hardware.proto plan.proto run.proto step.proto trace.proto
    config.cc encoding.cc fields.cc nearest.cc ranges.cc resolve.cc settings.cc settings_json.cc settings_text_format.cc
    file_bytes.cc files.cc profiles.cc python_names.cc validation.cc units.cc vocabulary.cc
  LINKS protobuf::libprotobuf nlohmann_json::nlohmann_json)
protobuf_generate(TARGET pipewright_proto IMPORT_DIRS ${PROJECT_SOURCE_DIR}
  PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated)

# The built-in hardware profiles are compiled in as text.
foreach(name core a100 h100 h200)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS profiles/${name}.txtpb)
  file(READ profiles/${name}.txtpb text)
  string(APPEND profiles "{\"${name}\", R\"profile(${text})profile\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/proto/profiles.inc CONTENT "@profiles@" @ONLY)

pipewright_folder(PCH base
  SOURCES checkpoint.proto config.proto failure.proto plan.proto run.proto step.proto trace.proto
    config.cc encoding.cc fields.cc nearest.cc ranges.cc resolve.cc settings.cc settings_json.cc settings_text_format.cc
    file_bytes.cc files.cc validation.cc units.cc vocabulary.cc
  LINKS protobuf::libprotobuf nlohmann_json::nlohmann_json)
protobuf_generate(TARGET pipewright_proto IMPORT_DIRS ${PROJECT_SOURCE_DIR}
  PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated)

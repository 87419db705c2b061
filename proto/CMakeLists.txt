pipewright_folder(
  SOURCES config.proto plan.proto trace.proto
  LINKS protobuf::libprotobuf)
protobuf_generate(TARGET pipewright_proto IMPORT_DIRS ${PROJECT_SOURCE_DIR}
  PROTOC_OUT_DIR ${PROJECT_BINARY_DIR}/generated)

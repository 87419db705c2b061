pipewright_folder(PCH torch
  SOURCES file.cc folder.cc format.cc safetensors.cc safetensors_header.cc weight_files.cc weight_match.cc
  USES proto tensors
  LINKS absl::crc32c nlohmann_json::nlohmann_json)

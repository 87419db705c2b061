pipewright_program(race_worker PCH nn
  SOURCES task.cc worker.cc
  LINKS pipewright pipewright_models absl::flags absl::flags_parse nlohmann_json::nlohmann_json)
pipewright_program(race_fma_peak SOURCES fma_peak.cc LINKS hwy::hwy)

pipewright_program(bench_parts PCH nn
  SOURCES kernels.cc parts.cc
  LINKS pipewright pipewright_models benchmark::benchmark protobuf::libprotobuf)
pipewright_program(bench_overhead PCH nn SOURCES overhead.cc LINKS pipewright pipewright_models)

pipewright_program(bench_parts TORCH
  SOURCES kernels.cc parts.cc
  LINKS pipewright pipewright_models benchmark::benchmark protobuf::libprotobuf)
pipewright_program(bench_overhead TORCH SOURCES overhead.cc LINKS pipewright pipewright_models)

pipewright_folder(TORCH
  SOURCES evaluator.cc executor.cc program.cc stage_run.cc
  USES engine/rewrite engine/transport engine/update partitioner scheduler tracer)

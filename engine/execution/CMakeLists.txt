pipewright_folder(TORCH
  SOURCES evaluator.cc executor.cc program.cc stage_run.cc trial.cc
  USES engine/memory engine/rewrite engine/transport engine/update partitioner scheduler tracer)

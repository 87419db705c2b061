pipewright_folder(PCH torch
  SOURCES evaluator.cc executor.cc program.cc stage_run.cc trial.cc
  USES engine/device engine/rewrite engine/transport engine/update partitioner scheduler tracer)

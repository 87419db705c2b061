pipewright_folder(PCH torch
  SOURCES
    compiler.cc evaluator.cc executable.cc executor.cc interpreter.cc kernel_call.cc microbatch.cc regions.cc
    replay.cc stage_run.cc stash.cc trial.cc
  USES engine/device engine/parameters engine/transport ir partitioner passes proto scheduler tensors tracer)

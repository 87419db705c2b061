pipewright_folder(PCH torch
  SOURCES
    backward_habits.cc comparison.cc deriver.cc differences.cc joined_outputs.cc lowering.cc microbatch_terms.cc
    numbers.cc part.cc row_analysis.cc row_probe.cc tail.cc tail_nodes.cc tail_run.cc terms.cc
  USES engine/device engine/runtime engine/transport ir passes proto tensors tracer)

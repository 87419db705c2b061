pipewright_folder(PCH torch
  SOURCES
    accumulator.cc advice.cc agreed_model.cc batch_runner.cc gradient_sum.cc recorded_step.cc result_builder.cc
    step_log.cc step_totals.cc stepper.cc
  USES
    engine/device engine/parameters engine/planning engine/runtime engine/transport launcher partitioner passes proto
    report scheduler tensors tracer)

pipewright_folder(PCH torch
  SOURCES
    accumulator.cc advice.cc agreed_model.cc batch_loss.cc batch_runner.cc gradient_sum.cc kept_tensors.cc
    recorded_step.cc result_builder.cc run_report.cc step_log.cc step_totals.cc stepper.cc surveyor.cc verification.cc
  USES
    engine/device engine/loss engine/parameters engine/planning engine/runtime engine/transport ir launcher
    partitioner passes proto report scheduler tensors tracer)

pipewright_folder(PCH torch
  SOURCES calibration.cc planning.cc report_dir.cc step_trace.cc subject.cc trace.cc
  USES engine/device engine/parameters engine/runtime engine/transport ir partitioner passes proto report tensors)

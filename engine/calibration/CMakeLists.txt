pipewright_folder(PCH torch
  SOURCES calibrate.cc
  USES engine/device engine/planning engine/step engine/transport proto tensors)

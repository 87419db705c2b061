pipewright_folder(PCH torch
  SOURCES agreement.cc collectives.cc gloo_group.cc job.cc split_collectives.cc
  USES launcher proto tensors
  LINKS pipewright_gloo_declarations)

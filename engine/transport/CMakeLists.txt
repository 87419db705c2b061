pipewright_folder(PCH torch
  SOURCES agreement.cc collectives.cc gloo_group.cc job.cc
  USES launcher proto
  LINKS pipewright_gloo_declarations)

pipewright_folder(PCH torch
  SOURCES agreement.cc exchange.cc gloo_group.cc job.cc
  USES engine/launch proto
  LINKS pipewright_gloo_declarations)

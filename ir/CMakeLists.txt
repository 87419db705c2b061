pipewright_folder(PCH torch
  SOURCES axes.cc builder.cc costs.cc graph.cc operator_info.cc operators.cc printer.cc verifier.cc
  USES tensors)

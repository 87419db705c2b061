pipewright_folder(PCH torch
  SOURCES
    axes.cc axis_rules.cc builder.cc costs.cc division.cc domains.cc graph.cc indexed_rows.cc live_rows.cc needs.cc
    operator_info.cc operators.cc precision.cc printer.cc rows.cc verifier.cc
  USES tensors)

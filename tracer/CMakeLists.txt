pipewright_folder(PCH torch
  SOURCES
    autograd_marker.cc bindings.cc function_recorder.cc interception.cc loss_terms.cc meta_run.cc operator_call.cc
    placeholder.cc recorder.cc shape_inference.cc snapshots.cc
  USES ir proto tensors)

pipewright_folder(PCH torch
  SOURCES
    autograd_marker.cc bindings.cc function_recorder.cc interception.cc label_count.cc meta_run.cc operator_call.cc
    placeholder.cc provenance.cc recorder.cc shape_inference.cc snapshots.cc
  USES ir proto tensors)

pipewright_folder(PCH torch
  SOURCES
    autograd_marker.cc backward_node.cc bindings.cc construction.cc costs.cc deferred.cc function_recorder.cc graph.cc interception.cc
    loss_terms.cc model_tensors.cc operator_call.cc operator_info.cc placeholder.cc recorder.cc recording.cc replay.cc
    shape_inference.cc shape_rules.cc snapshots.cc tape.cc tensor_type.cc trace.cc
  USES proto)

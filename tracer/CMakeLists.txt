pipewright_folder(PCH torch
  SOURCES
    autocast.cc autograd_marker.cc bindings.cc device_front.cc editions.cc function_recorder.cc gradient_hooks.cc
    interception.cc known_values.cc label_count.cc operator_call.cc placeholder.cc provenance.cc recorder.cc script.cc
    shape_inference.cc snapshots.cc
  USES ir proto tensors)

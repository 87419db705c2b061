pipewright_folder(PCH torch
  SOURCES backward_node.cc contents.cc deferred.cc model_tensors.cc modes.cc tensor_type.cc)

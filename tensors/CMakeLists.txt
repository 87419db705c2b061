pipewright_folder(PCH torch
  SOURCES
    backward_node.cc buffer_mirrors.cc contents.cc deferred.cc device_label.cc model_tensors.cc modes.cc tensor_type.cc
    transfers.cc write_watch.cc)

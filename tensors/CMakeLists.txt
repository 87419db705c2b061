pipewright_folder(PCH torch
  SOURCES
    backward_node.cc buffer_mirrors.cc contents.cc copy_lane.cc deferred.cc device_label.cc evictable.cc
    model_tensors.cc modes.cc split.cc stand_ins.cc tensor_type.cc threads.cc transfers.cc write_watch.cc)

pipewright_folder(PCH torch
  SOURCES checkpoint_writer.cc optimizer_options.cc resuming.cc saved_optimizer.cc saving.cc weights.cc
  USES checkpoint engine/parameters engine/step engine/transport launcher partitioner proto tensors)

pipewright_folder(PCH torch
  SOURCES
    background_task.cc job_store.cc children.cc cores.cc environment.cc failure.cc launcher.cc libtorch_version.cc
    membership.cc nccl_error.cc network.cc relay.cc rendezvous.cc signal_queue.cc stop_signal.cc supervisor.cc watch.cc
  USES proto
  LINKS absl::crc32c absl::synchronization)

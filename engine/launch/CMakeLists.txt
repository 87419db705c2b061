pipewright_folder(TORCH SOURCES children.cc environment.cc job_store.cc launcher.cc stop_signal.cc)

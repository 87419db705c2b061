pipewright_folder(SOURCES generators.cc messages.cc schedule.cc timeline.cc workload.cc)

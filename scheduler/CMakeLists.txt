pipewright_folder(SOURCES generators.cc list_scheduler.cc messages.cc schedule.cc simulator.cc workload.cc)

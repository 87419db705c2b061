pipewright_test(scheduler_test PCH test
  SOURCES bubble_test.cc schedule_test.cc reductions_test.cc simulator_test.cc workloads.cc
  LINKS pipewright_scheduler)

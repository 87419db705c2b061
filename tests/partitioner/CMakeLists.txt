pipewright_test(partitioner_test PCH test
  SOURCES cuts_test.cc layouts_test.cc pins_test.cc placement_test.cc planner_test.cc prices_test.cc search_test.cc traces.cc
  LINKS pipewright_partitioner)

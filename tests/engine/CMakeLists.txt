pipewright_program(engine_test TORCH
  SOURCES
    agreement_test.cc batch_test.cc checkpoint_test.cc deferred_test.cc ending_test.cc equality_test.cc formats_test.cc
    function_test.cc loss_test.cc main.cc planning_test.cc precision_test.cc property_test.cc random_model.cc
    reading_test.cc recording_test.cc refusal_test.cc rewrite_test.cc safetensors_header_test.cc sharding_test.cc
    state_test.cc toy.cc twins.cc update_test.cc weights_test.cc
  LINKS pipewright pipewright_models GTest::gmock protobuf::libprotobuf nlohmann_json::nlohmann_json)
set_source_files_properties(formats_test.cc PROPERTIES COMPILE_DEFINITIONS PIPEWRIGHT_FORMATS="${formats}")

# Runs the tests that `filter` picks in real processes, over real Gloo.
function(launch_engine_test name ranks filter)
  add_test(NAME ${name}
    COMMAND pipewright_command launch -n ${ranks} -- $<TARGET_FILE:engine_test> --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

launch_engine_test(engine_test_on_1 1 "-EightRanks.*:Ending.*:Property.*:Agreement.*")
launch_engine_test(engine_test_on_2 2 "-EightRanks.*:Ending.*:Property.*")
launch_engine_test(engine_test_on_4 4 "-EightRanks.*:Ending.*:Property.*")
launch_engine_test(engine_test_on_8 8 "EightRanks.*:Equality.*")
launch_engine_test(property_test 4 "Property.*")
foreach(test
    AFailingOperatorReachesEveryRankWithItsPlace ARankThatExitsIsNoticed ARankThatIsStuckRunsIntoTheTimeout
    ActivationsThatTurnOutEqualAreReported)
  launch_engine_test(Ending.${test} 4 Ending.${test})
  # The job fails, as it should.
  set_tests_properties(Ending.${test} PROPERTIES PASS_REGULAR_EXPRESSION "PASSED  \\] 1" FAIL_REGULAR_EXPRESSION "Failure")
endforeach()

add_library(simulated_gpu SHARED)
pipewright_configure(simulated_gpu PCH nn_test SOURCES simulated_gpu.cc LINKS pipewright)

pipewright_program(engine_test PCH nn_test
  SOURCES
    agreement_test.cc batch_test.cc checkpoint_folder_test.cc checkpoint_test.cc compiler_test.cc cores_test.cc
    dead_rows_test.cc deferred_test.cc ending_test.cc equality_test.cc formats_test.cc function_test.cc
    gpu_autocast_test.cc gpu_choice_test.cc gpu_script_test.cc gpu_test.cc hook_test.cc layout_test.cc loss_test.cc
    main.cc masters_test.cc module_test.cc nccl_test.cc
    parallel_test.cc planning_test.cc precision_test.cc property_test.cc random_loss.cc random_model.cc reading_test.cc
    recording_test.cc refusal_test.cc rewrite_test.cc safetensors_header_test.cc sharding_test.cc state_test.cc
    static_mode_test.cc toy.cc trace_test.cc twins.cc update_test.cc weights_test.cc
  LINKS pipewright pipewright_models simulated_gpu GTest::gmock protobuf::libprotobuf nlohmann_json::nlohmann_json)
set_source_files_properties(gpu_autocast_test.cc
  PROPERTIES COMPILE_DEFINITIONS PIPEWRIGHT_CALLS="${CMAKE_CURRENT_SOURCE_DIR}/autocast_calls.json")
set_source_files_properties(checkpoint_folder_test.cc formats_test.cc
  PROPERTIES COMPILE_DEFINITIONS PIPEWRIGHT_FORMATS="${formats}")

# Runs the tests that `filter` picks in real processes, over real Gloo.
function(launch_engine_test name ranks filter)
  add_test(NAME ${name}
    COMMAND pipewright_command launch -n ${ranks} -- $<TARGET_FILE:engine_test> --gtest_filter=${filter} ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

# The same for one test in which the job fails, as it should.
function(launch_ending_test name ranks)
  launch_engine_test(${name} ${ranks} ${name} ${ARGN})
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 60 PASS_REGULAR_EXPRESSION "PASSED  \\] 1" FAIL_REGULAR_EXPRESSION "Failure")
endfunction()

set(apart "EightRanks.*:Ending.*:Gpu.*:Misordered.*:Property.*")
launch_engine_test(engine_test_on_1 1 "-${apart}:Agreement.*")
launch_engine_test(engine_test_on_2 2 "-${apart}")
launch_engine_test(engine_test_on_4 4 "-${apart}")
launch_engine_test(engine_test_on_8 8 "EightRanks.*:Equality.*")
launch_engine_test(property_test 4 "Property.*")
foreach(test
    AFailingOperatorReachesEveryRankWithItsPlace ARankThatExitsIsNoticed ARankThatIsStuckRunsIntoTheTimeout
    ActivationsThatTurnOutEqualAreReported ASystemErrorOfNcclReachesEveryRankAndIsNoTimeout
    ATimeoutOfNcclNamesTheRankWithoutTransfers)
  launch_ending_test(Ending.${test} 4)
endforeach()

launch_engine_test(own_gpu_test 4 "AutoLayout.*:Gpu.*:DeadRows.*:Equality.*:Masters.*:Parallel*:Precision.*:Property.*:Sharding.*:StaticMode.*" own-gpu)
# The longest start first, so that no core is idle at the end.
set_tests_properties(engine_test_on_4 own_gpu_test PROPERTIES COST 200)
launch_engine_test(shared_gpu_test 2 "Gpu.*:Checkpoint.*:Deferred.*:Prepare.*:Reading.*:Weights.*" shared-gpu)
launch_ending_test(Misordered.AReceiveBeforeTheSendThatItNeedsIsADeadlock 2 own-gpu)
launch_ending_test(Misordered.TwoReceivesThatChangePlacesGetTheWrongMessages 2 own-gpu)

# pipewright_launched_test(<name> <program> <ranks> <filter>): real processes, over real Gloo.
function(pipewright_launched_test name program ranks filter)
  add_test(NAME ${name} COMMAND pipewright_command launch -n ${ranks} -- $<TARGET_FILE:${program}> --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

pipewright_program(engine_test TORCH
  SOURCES equality_test.cc main.cc toy.cc twins.cc update_test.cc
  LINKS pipewright pipewright_models GTest::gmock)

foreach(ranks 1 2 4)
  pipewright_launched_test(engine_test_on_${ranks} engine_test ${ranks} "-EightRanks.*")
endforeach()
pipewright_launched_test(engine_test_on_8 engine_test 8 "EightRanks.*:Equality.*")

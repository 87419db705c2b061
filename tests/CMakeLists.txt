# pipewright_test(<name> PCH <name> SOURCES <file>... [LINKS <target>...]): one GoogleTest program, run in one process.
function(pipewright_test name)
  pipewright_program(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
endfunction()

# What tests spend their time in is optimised elsewhere, and they compile much faster so.
add_library(pipewright_testing INTERFACE)
target_compile_options(pipewright_testing INTERFACE -O0)
target_link_libraries(pipewright_testing INTERFACE GTest::gmock nlohmann_json::nlohmann_json)
pipewright_pch(test pipewright_testing)
pipewright_pch(nn_test pipewright_testing torch)

set(formats ${CMAKE_CURRENT_SOURCE_DIR}/formats)

add_subdirectory(proto)
add_subdirectory(scheduler)
add_subdirectory(partitioner)
add_subdirectory(report)
add_subdirectory(tracer)
add_subdirectory(ir)
add_subdirectory(kernels)
add_subdirectory(rows)
add_subdirectory(engine)
add_subdirectory(models)
add_subdirectory(cli)
add_subdirectory(docs)
add_subdirectory(install)
add_subdirectory(launch)
add_subdirectory(hub)
add_subdirectory(fuzz)

# Each example must end with a loss below 0.1.
foreach(example carried_state custom_slice)
  add_test(NAME example_${example} COMMAND pipewright_command launch -n 2 -- $<TARGET_FILE:example_${example}>)
  set_tests_properties(example_${example} PROPERTIES TIMEOUT 120 PASS_REGULAR_EXPRESSION "step 40: loss 0\\.0")
endforeach()

# The tests that are written in Python. Those of a folder share one process, which imports PyTorch once. Those with
# bounds on how soon a fault is noticed get the machine to themselves.
if(PIPEWRIGHT_PYTHON)
  foreach(file docs python launch/test_faults.py launch/test_launchers.py launch/test_nodes.py)
    add_test(NAME ${file} COMMAND pytest tests/${file} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    set_tests_properties(${file} PROPERTIES
      TIMEOUT 900 ENVIRONMENT "PIPEWRIGHT_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
    if(PIPEWRIGHT_SANITIZED AND NOT file MATCHES ^launch/)
      set_property(TEST ${file} APPEND PROPERTY ENVIRONMENT ${sanitizer_preload})
    endif()
  endforeach()
  set_tests_properties(launch/test_faults.py PROPERTIES RUN_SERIAL ON)
  set_tests_properties(python PROPERTIES TIMEOUT 1800 COST 300)
endif()

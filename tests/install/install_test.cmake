# Installs BUILD, then builds the quickstart outside the checkout against that alone, and trains it on two ranks.

execute_process(COMMAND mktemp -d OUTPUT_VARIABLE scratch OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(prefix "${scratch}/a prefix")

function(run)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status EQUAL 0)
    file(REMOVE_RECURSE ${scratch})
    message(FATAL_ERROR "${ARGN} failed:\n${output}")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${prefix})
file(COPY ${CMAKE_CURRENT_LIST_DIR}/consumer/ ${SOURCE}/examples/quickstart.cc DESTINATION ${scratch}/source)
run(${CMAKE_COMMAND} -S ${scratch}/source -B ${scratch}/build -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CXX})
run(${CMAKE_COMMAND} --build ${scratch}/build)
run(${prefix}/bin/pipewright launch -n 2 -- ${scratch}/build/quickstart)
file(REMOVE_RECURSE ${scratch})

# The targets have a variance of 16.
if(NOT output MATCHES "step 100: loss 0\\.")
  message(FATAL_ERROR "the loss did not fall below 1:\n${output}")
endif()

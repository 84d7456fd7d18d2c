# add_script_test(NAME LABEL PYTHON_ARGUMENT...)
function(add_script_test name label)
  # The tests need no site packages, and loading those can take longer than a test.
  add_test(NAME ${name} COMMAND Python3::Interpreter -S ${ARGN})
  # Debian's programs leak, and get AddressSanitizer along with a sanitized preload.
  set(environment BUILD_DIR=${PROJECT_BINARY_DIR} PYTHONPATH=${PROJECT_SOURCE_DIR}/scripts
                  PYTHONDONTWRITEBYTECODE=1 ASAN_OPTIONS=detect_leaks=0)
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 600 ENVIRONMENT "${environment}"
    ENVIRONMENT_MODIFICATION "TSAN_OPTIONS=string_prepend:${thread_sanitizer_options}:")
endfunction()

# One test for each test method of test_SUITE.py, so that each has a network namespace to itself.
# add_system_tests(SUITE [LABEL])
function(add_system_tests suite)
  list(APPEND ARGN system)
  list(GET ARGN 0 label)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/test_${suite}.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
  file(STRINGS ${script} methods REGEX "^    def test_")
  list(TRANSFORM methods REPLACE "^    def test_([a-z0-9_]+).*" "\\1")
  foreach(method IN LISTS methods)
    add_script_test(${label}.${suite}.${method} ${label} ${script} Tests.test_${method})
  endforeach()
endfunction()

add_system_tests(examples)
add_system_tests(verbs_bench)
add_executable(impostor impostor.cpp)
target_link_libraries(impostor PRIVATE ibwsd-provider PkgConfig::rdmacm PkgConfig::verbs)
add_executable(query-example query_example.c)
target_link_libraries(query-example PRIVATE ibwsd)

foreach(suite offload plain_peer no_device shm paths strict failover rails failback key peers
              handshake impostor data_path large_transfers settings interface stat rules first_run
              forks groups two_rails qos devices mtu ibacm iwarp old_kernel containers networks
              causes totals switch short_flows strict_holders standby_listener)
  add_system_tests(${suite})
endforeach()
add_script_test(system.demo system -m support.demo)
add_script_test(system.doctor system ${CMAKE_CURRENT_SOURCE_DIR}/test_doctor.py)
if(NOT IBWSD_SANITIZE)
  # A sanitizer's runtime needs /proc.
  add_script_test(system.run system ${CMAKE_CURRENT_SOURCE_DIR}/test_run.py)
  add_script_test(system.install system ${CMAKE_CURRENT_SOURCE_DIR}/test_install.py)
endif()

add_subdirectory(../conformance ../conformance)

# These run for a fixed time, and what they send before set-up ends must stay under 1% of the rest.
# So they get the machine to themselves. Under a sanitizer the rest is too little for any early byte.
foreach(test offload.iperf3 offload.sockperf_ping_pong offload.sockperf_throughput offload.redis
             containers.redis containers.redis_through_dnat
             containers.redis_through_dnat_and_masquerading
             containers.redis_through_masquerading_to_a_random_port)
  set_tests_properties(system.${test} PROPERTIES RUN_SERIAL ON)
  if(IBWSD_SANITIZE)
    set_property(TEST system.${test} APPEND PROPERTY ENVIRONMENT IBWSD_NO_IPOIB=1)
  endif()
endforeach()

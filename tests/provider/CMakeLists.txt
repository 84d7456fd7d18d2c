add_executable(stream_tests
  stream/end.cpp stream/fakes.cpp stream/world.cpp
  stream/bad_peer_test.cpp stream/endings_test.cpp stream/link_test.cpp stream/moves_test.cpp
  stream/proof_test.cpp stream/schedule_test.cpp stream/urgent_byte_test.cpp)
target_link_libraries(stream_tests PRIVATE ibwsd-stream GTest::gtest_main)
gtest_discover_tests(stream_tests TEST_PREFIX stream. DISCOVERY_MODE PRE_TEST
                     PROPERTIES LABELS stream TIMEOUT 300)

file(GLOB epoll_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/preload/epoll_*.cpp)
add_executable(provider_tests cpu_quota_test.cpp failover_test.cpp formats_test.cpp
               checkpoint_test.cpp connect_limiter_test.cpp device_filter_test.cpp
               membership_test.cpp rail_balance_test.cpp syn_exchange_test.cpp
               parts_test.cpp rules_test.cpp safety_test.cpp owner_record_test.cpp
               offload_fsm_test.cpp short_flow_filter_test.cpp socket_test.cpp wake_test.cpp mutex_test.cpp
               doorbell_test.cpp lease_test.cpp waiter_test.cpp yield_trials_test.cpp
               linger_limit_test.cpp trial_policy_test.cpp epoll_set_test.cpp ${epoll_sources}
               ${PROJECT_SOURCE_DIR}/preload/seccomp_filter.cpp)
target_link_libraries(provider_tests PRIVATE ibwsd-provider GTest::gtest_main)
gtest_discover_tests(provider_tests TEST_PREFIX provider. DISCOVERY_MODE PRE_TEST
                     PROPERTIES LABELS provider TIMEOUT 60)
ibwsd_sanitize_unoptimised(provider_tests)

add_executable(path_manager_tests path_manager_test.cpp)
target_link_libraries(path_manager_tests PRIVATE ibwsd-provider GTest::gtest_main)
target_compile_definitions(path_manager_tests PRIVATE IBWSD_SIM_PROGRAM="$<TARGET_FILE:ibwsd-sim>")
add_dependencies(path_manager_tests ibwsd-sim)
ibwsd_sanitize_unoptimised(path_manager_tests)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS path_manager_test.cpp)
file(STRINGS path_manager_test.cpp cases REGEX "^TEST_F")
list(TRANSFORM cases REPLACE "^TEST_F\\((.*), (.*)\\).*" "\\1.\\2")
foreach(profile split-port roce)
  foreach(case IN LISTS cases)
    add_test(NAME paths.${profile}.${case} COMMAND ibwsd-sim run --profile ${profile} --
             $<TARGET_FILE:path_manager_tests> --gtest_filter=${case})
    set_tests_properties(paths.${profile}.${case} PROPERTIES LABELS provider TIMEOUT 60)
  endforeach()
endforeach()

add_test(NAME provider.layers COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/test_layers.py)

add_executable(chaos-load conversation.cpp main.cpp script.cpp worker.cpp)
target_link_libraries(chaos-load PRIVATE example-support)
add_dependencies(chaos-load ibwsd-cli ibwsd-sim)

add_executable(chaos-script-tests script.cpp script_test.cpp)
target_include_directories(chaos-script-tests PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(chaos-script-tests PRIVATE GTest::gtest_main)
ibwsd_sanitize_unoptimised(chaos-script-tests)
add_test(NAME chaos.script COMMAND chaos-script-tests)
set_tests_properties(chaos.script PROPERTIES LABELS chaos TIMEOUT 60)

set(seed 0)
foreach(apm off on)
  foreach(profile dual-port split-port roce)
    math(EXPR seed "${seed} + 1")
    if(IBWSD_SANITIZE AND NOT "${profile}.${apm}" MATCHES "dual-port.on|roce.off")
      continue()
    endif()
    add_script_test(chaos.${profile}.apm-${apm} chaos ${CMAKE_CURRENT_SOURCE_DIR}/main.py
                    --seed ${seed} --profile ${profile} --apm ${apm} --connections 20 --faults 16
                    --kills 45)
  endforeach()
endforeach()
add_script_test(chaos.shm chaos ${CMAKE_CURRENT_SOURCE_DIR}/main.py
                --seed 7 --profile shm --connections 20 --faults 40 --kills 90)

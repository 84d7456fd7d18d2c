add_executable(differential accounts.cpp calls.cpp heir.cpp main.cpp moves.cpp pair.cpp
                            sequence.cpp steps_buffers.cpp steps_calls.cpp steps_moves.cpp
                            steps_waiting.cpp twins.cpp)
# Their <linux/tcp.h> defines the same structures as libc's <netinet/tcp.h>.
set_source_files_properties(accounts.cpp pair.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(differential PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(differential PRIVATE CXXOPTS_NO_REGEX
  IBWSD_SIM_PROGRAM="$<TARGET_FILE:ibwsd-sim>")
target_link_libraries(differential PRIVATE cxxopts::cxxopts Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(differential ibwsd-cli ibwsd-sim)
ibwsd_sanitize_unoptimised(differential)

set(command $<TARGET_FILE:ibwsd-cli> run -- $<TARGET_FILE:differential>)
add_test(NAME differential COMMAND ibwsd-sim run -- ${command} --count 60)
add_test(NAME differential.shm COMMAND ibwsd-sim run -- env IBWSD_SHM=1 ${command} --count 30)
set_tests_properties(differential differential.shm PROPERTIES LABELS differential TIMEOUT 600)

# add_conformance_test(CASE_FILE MODE [OPTION...] [-- WRAPPER...])
function(add_conformance_test case_file mode)
  cmake_path(GET case_file STEM stem)
  if(IBWSD_SANITIZE MATCHES thread)
    list(PREPEND ARGN --except ${CMAKE_CURRENT_SOURCE_DIR}/not-under-thread-sanitizer)
  endif()
  add_script_test(conformance.${stem}.${mode} conformance ${CMAKE_CURRENT_SOURCE_DIR}/run
                  --cases ${case_file} ${ARGN})
  # The longest start first, so that no core is idle at the end.
  set_tests_properties(conformance.${stem}.${mode} PROPERTIES COST 10)
endfunction()

# Python loads it with no sanitizer's runtime, too.
add_library(conformance-native MODULE native.c native_limits.c)
target_include_directories(conformance-native PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(conformance-native PRIVATE -fno-sanitize=all)
# Binding a symbol at its first call takes more stack than a small coroutine has.
target_link_options(conformance-native PRIVATE -fno-sanitize=all LINKER:-z,now)

foreach(name plugin interposer no_memory io_uring)
  add_library(conformance-${name} MODULE native_${name}.c)
  target_compile_options(conformance-${name} PRIVATE -fno-sanitize=all -U_FORTIFY_SOURCE)
  target_link_options(conformance-${name} PRIVATE -fno-sanitize=all)
  add_dependencies(conformance-native conformance-${name})
endforeach()
target_link_libraries(conformance-io_uring PRIVATE PkgConfig::uring)

if(NOT IBWSD_SANITIZE)
  foreach(name echo echo-asan echo-asan-options)
    add_executable(conformance-${name} native_echo.c)
    add_dependencies(conformance-native conformance-${name})
    if(name MATCHES asan)
      target_compile_options(conformance-${name} PRIVATE -fsanitize=address)
      target_link_options(conformance-${name} PRIVATE -fsanitize=address)
    endif()
  endforeach()
  target_compile_definitions(conformance-echo-asan-options PRIVATE OWN_SANITIZER_OPTIONS)

  foreach(name unwinding unwinding-static)
    add_executable(conformance-${name} native_unwinding.cpp)
    add_dependencies(conformance-native conformance-${name})
  endforeach()
  target_link_options(conformance-unwinding-static PRIVATE -static-libgcc -static-libstdc++)
endif()

set(offload --offload -- $<TARGET_FILE:ibwsd-sim> run)
set(ibwsd_run $<TARGET_FILE:ibwsd-cli> run)

file(GLOB case_files CONFIGURE_DEPENDS cases.py cases_*.py)
# A process can have only one checker of its memory.
if(IBWSD_SANITIZE)
  list(FILTER case_files EXCLUDE REGEX "/cases_memory_checkers\\.py$")
endif()
foreach(case_file IN LISTS case_files)
  add_conformance_test(${case_file} offload ${offload} -- ${ibwsd_run} --)
  # The other ways add little to that, so the slowest runs are left out. Shared memory has races of
  # its own to look for.
  if(case_file MATCHES "/cases\\.py$" OR NOT IBWSD_SANITIZE MATCHES address)
    add_conformance_test(${case_file} shm --offload -- ${ibwsd_run} --)
  endif()
  if(case_file MATCHES "/cases\\.py$" AND NOT IBWSD_SANITIZE)
    add_conformance_test(${case_file} no_device -- env IBWSD_SHM=0 ${ibwsd_run} --)
  endif()
  if(case_file MATCHES "/cases(_processes)?\\.py$")
    add_conformance_test(${case_file} apm ${offload} -- ${ibwsd_run} --apm --)
  endif()
endforeach()

# scripts/test-containers runs them all.
add_conformance_test(${CMAKE_CURRENT_SOURCE_DIR}/cases.py containers --only
  half_close,epoll_level_edge_oneshot,forked_child_takes_over_with_unread_data
  --offload -- ${CMAKE_CURRENT_SOURCE_DIR}/between-containers ${ibwsd_run} --)

set(strict_cases ${CMAKE_CURRENT_SOURCE_DIR}/strict.py)
add_conformance_test(${strict_cases} offload ${offload} -- ${ibwsd_run} --strict --)
add_conformance_test(${strict_cases} shm --offload -- ${ibwsd_run} --strict --)

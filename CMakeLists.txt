cmake_minimum_required(VERSION 3.25)
project(ibwsd VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "TCP programs over RDMA, with failover")

include(GNUInstallDirs)
include(cmake/BuildOptions.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(provider)
# Its <linux/tcp.h> defines the same structures as libc's <netinet/tcp.h>.
set_source_files_properties(provider/transport/kernel/kernel_anchor.cpp DIRECTORY provider
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_subdirectory(preload)
add_subdirectory(tools)
add_subdirectory(examples)
add_subdirectory(packaging)

if(IBWSD_BUILD_TESTS)
  enable_testing()
  include(GoogleTest)
  add_subdirectory(tests)
endif()

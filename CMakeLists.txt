cmake_minimum_required(VERSION 3.25)
project(ibwsd VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "TCP programs over RDMA, with failover")

include(GNUInstallDirs)
include(cmake/BuildOptions.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(provider)
add_subdirectory(preload)
add_subdirectory(tools)
add_subdirectory(examples)
add_subdirectory(packaging)

if(IBWSD_BUILD_TESTS)
  enable_testing()
  include(GoogleTest)
  add_subdirectory(tests)
endif()

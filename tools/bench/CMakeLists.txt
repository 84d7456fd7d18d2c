add_executable(verbs-bench channel.cpp main.cpp)
target_link_libraries(verbs-bench PRIVATE example-support PkgConfig::rdmacm PkgConfig::verbs)

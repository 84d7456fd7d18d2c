add_library(example-support STATIC support/command_line.cpp support/histogram.cpp
                                   support/listener.cpp support/socket.cpp
                                   ${PROJECT_SOURCE_DIR}/provider/support/result.cpp)
target_include_directories(example-support PUBLIC ${PROJECT_SOURCE_DIR})
# Without std::regex, cxxopts builds several times faster.
target_compile_definitions(example-support PUBLIC CXXOPTS_NO_REGEX)
target_link_libraries(example-support PUBLIC cxxopts::cxxopts tl::expected)
ibwsd_sanitize_unoptimised(example-support)

add_executable(echo-server echo_server.cpp)
target_link_libraries(echo-server PRIVATE example-support Threads::Threads)

add_executable(echo-server-uv echo_server_uv.cpp)
target_link_libraries(echo-server-uv PRIVATE example-support PkgConfig::uv)

add_executable(echo-client client/main.cpp client/exchange.cpp client/meter.cpp client/options.cpp
                           client/pattern.cpp)
target_link_libraries(echo-client PRIVATE example-support)

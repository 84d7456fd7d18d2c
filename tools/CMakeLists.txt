add_subdirectory(bench)
add_subdirectory(ibwsd)
add_subdirectory(sim)

add_subdirectory(differential)
add_subdirectory(provider)
add_subdirectory(sim)
add_subdirectory(system)

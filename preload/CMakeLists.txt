add_library(ibwsd-preload MODULE
  epoll_collector.cpp epoll_entry.cpp epoll_exposure.cpp epoll_interest_list.cpp
  epoll_kernel_set.cpp epoll_membership.cpp epoll_ready_list.cpp epoll_set.cpp epoll_sharing.cpp
  epoll_sleepers.cpp epoll_waits.cpp fork_handlers.cpp hooks_open.cpp
  hooks_aio.cpp hooks_loader.cpp interposer_lookup.cpp libc_redirects.cpp loaded_object.cpp
  hooks_io_uring.cpp ring_requests.cpp submission_queue.cpp hooks_pidfd.cpp sanitizers.cpp
  allocator.cpp descriptors.cpp hooks_descriptor.cpp hooks_epoll.cpp
  hooks_identity.cpp hooks_io.cpp hooks_poll.cpp hooks_process.cpp hooks_socket.cpp hooks_splice.cpp
  hooks_options.cpp faults.cpp hooks_clone.cpp hooks_sandbox.cpp seccomp_filter.cpp
  system_calls.cpp withdrawal.cpp adoption.cpp handover.cpp inherited_sockets.cpp manifest.cpp
  dormant_sockets.cpp hooks_shell.cpp program_file.cpp stdio_redirects.cpp vfork_parent.cpp
  provisional_sockets.cpp hooks_syscall.cpp lifecycle.cpp listeners.cpp poller.cpp
  signals.cpp staging_pipe.cpp)
# The fortified headers would define some of the hooks inline.
target_compile_options(ibwsd-preload PRIVATE -U_FORTIFY_SOURCE -fno-semantic-interposition)
target_link_libraries(ibwsd-preload PRIVATE ibwsd-provider)
# The program may bring a libstdc++ or a libsodium of its own, of any version.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(ibwsd-preload PROPERTIES LINK_DEPENDS ${exports})
target_link_options(ibwsd-preload PRIVATE -static-libstdc++ LINKER:--version-script=${exports}
  LINKER:--exclude-libs,libstdc++.a:libsodium.a LINKER:--gc-sections LINKER:-z,defs LINKER:-z,nodelete
  LINKER:-Bsymbolic-functions LINKER:-z,now LINKER:--as-needed)
# The service thread must start through a sanitizer's runtime too, which may come before the hook.
target_link_options(ibwsd-preload PRIVATE LINKER:--export-dynamic-symbol=pthread_create)
# A sanitizer must see each exception, and loads libgcc_s anyway.
if(NOT IBWSD_SANITIZE)
  target_sources(ibwsd-preload PRIVATE exceptions.cpp unwinder.cpp)
  # The calls to their functions appear only after link-time optimisation. A frame that handled
  # exceptions would define the personality routines' pointers a second time.
  set_source_files_properties(exceptions.cpp unwinder.cpp PROPERTIES
                              COMPILE_OPTIONS "-fno-lto;-fno-exceptions;-fdata-sections" SKIP_UNITY_BUILD_INCLUSION ON)
  set(wrapped GetDataRelBase GetIPInfo GetLanguageSpecificData GetRegionStart GetTextRelBase Resume
              SetGR SetIP)
  list(TRANSFORM wrapped PREPEND LINKER:--wrap=_Unwind_)
  target_link_options(ibwsd-preload PRIVATE -static-libgcc ${wrapped})
endif()
ibwsd_optimise_across_files(ibwsd-preload)
# Link-time optimisation makes the code, and so takes these options at the link.
get_target_property(is_optimised_at_link ibwsd-preload INTERPROCEDURAL_OPTIMIZATION)
if(is_optimised_at_link)
  set(layout ${CMAKE_CURRENT_SOURCE_DIR}/layout.ld)
  set_property(TARGET ibwsd-preload APPEND PROPERTY LINK_DEPENDS ${layout})
  target_link_options(ibwsd-preload PRIVATE -ffunction-sections -fdata-sections LINKER:-T,${layout})
endif()

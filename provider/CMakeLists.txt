add_library(ibwsd-stream STATIC
  stream/proof.cpp stream/receiver.cpp stream/records.cpp stream/sender.cpp stream/stream_io.cpp
  stream/stream_endings.cpp stream/stream_moves.cpp stream/stream_records.cpp
  stream/stream_loans.cpp stream/loans.cpp
  support/guarded_copy.cpp)
target_include_directories(ibwsd-stream PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

add_library(ibwsd-support STATIC
  support/endpoint.cpp support/event_loop.cpp support/log.cpp support/mappings.cpp
  support/mutex.cpp support/cpu_quota.cpp support/futex.cpp support/proc_files.cpp
  support/private_fd.cpp support/result.cpp support/settings.cpp support/words.cpp
  support/local_socket.cpp support/shared_memory.cpp support/socket_owner.cpp
  support/rules.cpp support/rules_text.cpp support/spelling.cpp
  support/affinity.cpp support/own_stack.cpp support/threads.cpp support/poll_now.cpp)
target_include_directories(ibwsd-support PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(ibwsd-support PUBLIC Threads::Threads)

# rdma-core's headers only: its libraries are loaded on first need.
add_library(ibwsd-provider STATIC
  cm/acceptor.cpp cm/connector.cpp cm/desk.cpp cm/door.cpp cm/engine.cpp cm/gate.cpp
  cm/listener.cpp cm/listening_id.cpp cm/lobby.cpp
  cm/navigator.cpp cm/navigator_failover.cpp cm/rail_book.cpp cm/request_listener.cpp
  cm/session.cpp cm/shared_key.cpp cm/switchboard.cpp cm/wire.cpp
  cm/neighbour.cpp cm/neighbourhood.cpp cm/noticeboard.cpp cm/reception.cpp
  fabric/apm.cpp fabric/cm_channel.cpp fabric/device.cpp fabric/path.cpp fabric/path_resolver.cpp
  fabric/fork_safety.cpp fabric/host_monitor.cpp fabric/iwarp.cpp
  fabric/mtu.cpp fabric/quarantine.cpp fabric/rail.cpp fabric/rdma_api.cpp
  link/adapters.cpp link/anchor_options.cpp
  link/completion_queue.cpp link/kernel_anchor.cpp link/memory_pool.cpp
  link/progress.cpp link/rdma_link.cpp link/ring_filler.cpp
  link/shm_channel.cpp link/shm_hub.cpp link/shm_link.cpp link/deferred_wake.cpp
  link/peer_waker.cpp link/wake_socket.cpp
  socket/connection.cpp socket/connection_io.cpp socket/connection_links.cpp
  socket/connection_loans.cpp socket/connection_meeting.cpp socket/connection_parting.cpp
  socket/connection_options.cpp
  socket/connection_report.cpp socket/connection_sharing.cpp socket/relay.cpp socket/services.cpp
  socket/share.cpp socket/waiter.cpp socket/connection_splice.cpp socket/unhooked_waits.cpp
  stats/entry.cpp stats/table.cpp)
target_link_libraries(ibwsd-provider PUBLIC ibwsd-stream ibwsd-support ${CMAKE_DL_LIBS})
# liburing's header only, for the layout of its rings.
target_include_directories(ibwsd-provider SYSTEM PUBLIC ${uring_INCLUDE_DIRS})

# What a program links to call the public header. The preload, where present, answers in its place.
add_library(ibwsd SHARED support/words.cpp support/without_preload.cpp)
target_include_directories(ibwsd PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(ibwsd PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
target_link_options(ibwsd PRIVATE LINKER:--as-needed)
ibwsd_optimise_across_files(ibwsd-stream ibwsd-support ibwsd-provider)

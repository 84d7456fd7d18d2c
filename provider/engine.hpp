#pragma once

#include "provider/socket/services.hpp"
#include "provider/socket/socket_host.hpp"
#include "provider/transport/rdma/rdma_transport.hpp"
#include "provider/transport/shm/shm_transport.hpp"

namespace ibwsd {

// Owns what the service thread runs. A process has at most one; it starts on first need and
// is never destroyed. The child of fork leaves its parent's untouched and starts its own.
class Engine {
 public:
  // The error's code is ENODEV if the host has no RDMA device, and EAGAIN if it has just lost it.
  static Result<Engine*> get();
  static Result<Engine*> get_even_without_rdma();
  // Whether get() is sure to fail just now. It takes no lock.
  static bool lacks_rdma();
  static Engine* running() { return running_.load(std::memory_order_acquire); }
  static SocketHost& socket_host();
  // False if the socket is not connected.
  static bool describe(Socket& socket, ibwsd_info& info);

  // Keep the service thread out of rdma-core and the allocator while the process is copied.
  static void before_fork();
  static void after_fork(bool in_child);
  // Ends the service thread, and starts no other in this process. No connection may be intercepted.
  static void retire();
  // For calls that the kernel refuses to a process with threads. The new thread is in whatever
  // namespaces the caller then is.
  void without_service_thread(const std::function<void()>& change);
  // The kernel's connection manager serves a descriptor only under the credentials that opened it.
  // So the service thread stands still during `change`, and then opens another.
  void change_credentials(const std::function<void()>& change);
  // Before exit or exec, so that no request meets a CM listener that is being torn down.
  void leave_listeners();
  // exec closes the library's sockets with no LingerLimit, so they must be empty by then.
  void before_exec();
  void after_failed_exec();
  // Now, and not on first use: a driver may need a thread or a right that the process gives up.
  void open_devices();

  EventLoop& loop() { return loop_; }
  Services& services() { return services_; }
  RdmaTransport& rdma_transport() { return rdma_; }
  ShmTransport& shm_transport() { return shm_; }

 private:
  static Result<Engine*> start_with_rdma();
  static Result<Engine*> start();
  void reopen_channel();
  void call_within(Duration patience, std::function<void()> task);

  static inline constinit std::atomic<Engine*> running_ = nullptr;

  std::atomic<bool> has_rdma_ = false;
  EventLoop loop_;
  Services services_{loop_};
  RdmaTransport rdma_{loop_};
  ShmTransport shm_{loop_};
};

}  // namespace ibwsd

// An echo server on one libuv loop.

#include <uv.h>

#include <array>
#include <csignal>
#include <memory>

#include "examples/support/listener.hpp"

namespace example {
namespace {

Failure uv_error(const std::string& action, int code) {
  return make_error(-code, action + ": " + uv_strerror(code));
}

uv_stream_t* as_stream(uv_tcp_t& tcp) {
  return reinterpret_cast<uv_stream_t*>(&tcp);
}

uv_handle_t* as_handle(uv_tcp_t& tcp) {
  return reinterpret_cast<uv_handle_t*>(&tcp);
}

// Back-pressure: there is one buffer, and nothing is read while part of it is still to be written.
// So a client that does not read is slowed down instead of filling the server's memory.
class Connection {
 public:
  // The loop owns the connection from here until its handle has closed.
  static void accept_from(uv_stream_t* listener) {
    auto connection = std::make_unique<Connection>();
    if (const int code = uv_tcp_init(listener->loop, &connection->tcp_)) {
      return print_error(uv_error("uv_tcp_init", code).value());
    }
    connection.release()->start(listener);
  }

 private:
  template <typename Handle>
  static Connection& of(Handle* handle) {
    return *static_cast<Connection*>(handle->data);
  }

  void start(uv_stream_t* listener) {
    tcp_.data = write_.data = this;
    if (succeeded("accept", uv_accept(listener, as_stream(tcp_))) &&
        succeeded("setsockopt", uv_tcp_nodelay(&tcp_, 1))) {
      resume_reading();
    }
  }

  void resume_reading() {
    const auto lend_buffer = [](uv_handle_t* handle, size_t, uv_buf_t* lent) {
      *lent = uv_buf_init(of(handle).buffer_.data(), kBufferSize);
    };
    const auto on_read = [](uv_stream_t* stream, ssize_t count, const uv_buf_t*) {
      of(stream).handle_read(static_cast<int>(count));
    };
    succeeded("read", uv_read_start(as_stream(tcp_), lend_buffer, on_read));
  }

  void handle_read(int count) {
    if (count == UV_EOF) return close();
    if (succeeded("read", count) && count > 0) echo(std::span(buffer_).first(count));
  }

  void echo(std::span<char> bytes) {
    uv_buf_t unsent{bytes.data(), bytes.size()};
    const int written = uv_try_write(as_stream(tcp_), &unsent, 1);
    if (written != UV_EAGAIN) {
      if (!succeeded("write", written)) return;
      bytes = bytes.subspan(written);
    }
    if (bytes.empty()) return;

    uv_read_stop(as_stream(tcp_));
    unsent = {bytes.data(), bytes.size()};
    const auto on_written = [](uv_write_t* request, int code) {
      if (of(request).succeeded("write", code)) of(request).resume_reading();
    };
    succeeded("write", uv_write(&write_, as_stream(tcp_), &unsent, 1, on_written));
  }

  // Closes the connection if `code` is an error.
  bool succeeded(const char* action, int code) {
    if (code >= 0) return true;
    print_error(uv_error(action, code).value());
    close();
    return false;
  }

  void close() {
    uv_close(as_handle(tcp_), [](uv_handle_t* handle) { delete &of(handle); });
  }

  static constexpr unsigned kBufferSize = 128 * 1024;

  uv_tcp_t tcp_{};
  uv_write_t write_{};
  std::array<char, kBufferSize> buffer_{};
};

class Server {
 public:
  explicit Server(const ServerOptions& options) : options_(options) {}

  // Returns once the listener and every connection have closed.
  Status run() {
    auto socket = IBWSD_TRY(listen_and_announce(options_.address));
    uv_loop_t* const loop = uv_default_loop();
    if (loop == nullptr) return make_error(ENOMEM, "cannot create the event loop");
    if (const int code = uv_tcp_init(loop, &listener_)) return uv_error("uv_tcp_init", code);

    Status status = start_accepting(std::move(socket));
    if (!status) uv_close(as_handle(listener_), nullptr);
    uv_run(loop, UV_RUN_DEFAULT);
    uv_loop_close(loop);
    return status;
  }

 private:
  Status start_accepting(Socket socket) {
    if (const int code = uv_tcp_open(&listener_, socket.fd())) return uv_error("uv_tcp_open", code);
    socket.release();
    listener_.data = this;
    const auto on_connection = [](uv_stream_t* listener, int code) {
      static_cast<Server*>(listener->data)->handle_connection(code);
    };
    if (const int code = uv_listen(as_stream(listener_), SOMAXCONN, on_connection)) {
      return uv_error("listen", code);
    }
    return {};
  }

  void handle_connection(int code) {
    if (code < 0) return print_error(uv_error("accept", code).value());
    Connection::accept_from(as_stream(listener_));
    if (!options_.accepts_more_than(++accepted_)) uv_close(as_handle(listener_), nullptr);
  }

  ServerOptions options_;
  uv_tcp_t listener_{};
  int64_t accepted_ = 0;
};

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  using namespace example;
  auto options = parse_server_options("Echoes TCP, on one libuv loop.", argc, argv);
  if (!options) return fail(options.error(), kExitUsage);
  // libuv uses write(), which has no MSG_NOSIGNAL.
  std::signal(SIGPIPE, SIG_IGN);
  auto status = Server(*options).run();
  return status ? 0 : fail(status.error());
}

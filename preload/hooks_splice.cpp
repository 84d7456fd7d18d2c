// sendfile and splice. A link has no pages to pass, so both go through a buffer.
#include <sys/stat.h>

#include "preload/direct_call.hpp"
#include "preload/kernel_pace.hpp"
#include "preload/staging_pipe.hpp"
#include "preload/transfer.hpp"
#include "provider/socket/splice_io.hpp"
#include "provider/support/poll_now.hpp"

IBWSD_NEXT(sendfile)
IBWSD_NEXT(splice)

namespace ibwsd {
namespace {

// Reads only about as much as will be taken.
IoResult copy_file(Socket& socket, int file, off_t* offset, size_t count) {
  constexpr size_t kPiece = (64 << 10) - kOddMargin;
  const off_t start = offset != nullptr ? *offset : lseek(file, 0, SEEK_CUR);
  if (start < 0) {
    return offset == nullptr && errno == EBADF ? -EBADF : -EINVAL;
  }
  count = within_one_transfer(count);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(std::min(count, kPiece));
  IoResult total = 0;
  IoResult last = 0;
  for (bool more = true; more && static_cast<size_t>(total) < count;) {
    const ssize_t got = pread(file, buffer.get(), std::min(count - total, kPiece), start + total);
    last = got < 0 ? -errno : 0;
    if (got > 0) {
      IoCursor from(std::span(buffer.get(), got));
      last = socket.io.send(from, 0);
    }
    total += std::max<IoResult>(last, 0);
    more = got > 0 && (last == got || (last == kAskKernel && total > 0));
    if (more && last == kAskKernel) {
      break;
    }
  }
  if (offset != nullptr) {
    *offset = start + total;
  } else if (total > 0) {
    lseek(file, start + total, SEEK_SET);
  }
  return total > 0 ? total : last;
}

// One splice between a connection and a pipe of the program's.
class Splice {
 public:
  Splice(Socket& socket, int pipe, bool pipe_blocks, StagingPipe& staging)
      : socket_(socket), pipe_(pipe), pipe_blocks_(pipe_blocks), staging_(staging) {}

  // As on Linux it waits for the pipe first, and SPLICE_F_NONBLOCK does not apply to the socket.
  IoResult fill_pipe(int fd, size_t count) {
    for (;;) {
      const IoResult events = await_pipe(POLLOUT);
      if (events < 0 || (events & POLLERR) != 0) {
        return events < 0 ? events : -EPIPE;
      }
      IoCursor first(staging_.buffer(1));
      if (const IoResult waiting = socket_.io.receive(first, MSG_PEEK); waiting <= 0) {
        return waiting;
      }
      const IoResult moved = receive_pieces(fd, count);
      if (moved != -EAGAIN) {
        return moved;
      }
    }
  }

  // Others may be reading the pipe too, so bytes are sent only once they have been taken from it.
  IoResult drain_pipe(size_t count, int flags) {
    IoResult total = kPipeEmpty;
    while (total == kPipeEmpty) {
      const IoResult events = await_pipe(POLLIN);
      if (events < 0 || (events & POLLIN) == 0) {
        return std::min<IoResult>(events, 0);
      }
      total = send_piece(count, flags);
    }
    while (total > 0 && static_cast<size_t>(total) < count && may_go_on()) {
      const IoResult sent = send_piece(count - total, flags);
      if (sent <= 0) {
        break;
      }
      total += sent;
    }
    return total;
  }

  // The same by the kernel's own splice, if the socket has no stream and does not block.
  template <typename Kernel>
  std::optional<IoResult> drain_pipe_by_kernel(Kernel kernel) {
    while (!socket_.intercepted()) {
      if (const IoResult events = await_pipe(POLLIN); events < 0) {
        return events;
      }
      const std::optional<IoResult> sent = send_by_kernel(socket_, kernel);
      // EAGAIN is the socket's, unless another reader has emptied the pipe.
      if (sent != -EAGAIN || pipe_events(POLLIN) != 0) {
        return sent;
      }
    }
    return std::nullopt;
  }

 private:
  // Another reader came first. It must differ from the socket's EAGAIN.
  static constexpr IoResult kPipeEmpty = -ENODATA;

  short pipe_events(short wanted) const {
    pollfd entry{pipe_, wanted, 0};
    poll_now(std::span(&entry, 1));
    return entry.revents;
  }

  // Gives its poll events, or a negated errno value.
  IoResult await_pipe(short wanted) {
    pollfd entry{pipe_, wanted, pipe_events(wanted)};
    while (entry.revents == 0 && pipe_blocks_) {
      Waiter& waiter = Waiter::current();
      Services::take_turn();
      waiter.reset();
      if (waiter.wait(std::span(&entry, 1), {}) == Waiter::Outcome::kInterrupted) {
        return kRestart;
      }
    }
    return entry.revents != 0 ? entry.revents : -EAGAIN;
  }

  // A pipe counts pages, and tells only whether it is empty or full.
  size_t sure_room() const {
    int queued = 0;
    if (ioctl(pipe_, FIONREAD, &queued) == 0 && queued == 0) {
      return std::max(real::fcntl(pipe_, F_GETPIPE_SZ), PIPE_BUF);
    }
    return pipe_events(POLLOUT) != 0 ? PIPE_BUF : 0;
  }

  // Goes on for as long as whole pieces move. Where another holder may go on meanwhile, what the
  // pipe refuses cannot always be put back.
  IoResult receive_pieces(int fd, size_t count) {
    const bool is_shared = socket_.ownership.is_shared();
    for (size_t total = 0;;) {
      const size_t most =
          std::min({count - total, StagingPipe::kPiece, is_shared ? sure_room() : count});
      const IoResult moved = most > 0 ? receive_piece(fd, most, total == 0) : -EAGAIN;
      total += std::max<IoResult>(moved, 0);
      if (moved != static_cast<IoResult>(most) || total == count) {
        return total > 0 ? static_cast<IoResult>(total) : moved;
      }
    }
  }

  IoResult receive_piece(int fd, size_t most, bool is_first) {
    const std::span<std::byte> buffer = staging_.buffer(most);
    const Offered offered = receive_offered(
        socket_, buffer, is_first,
        [&](size_t size) { return staging_.put(pipe_, buffer.first(size)); },
        [&](size_t size) {
          return real::splice(fd, nullptr, pipe_, nullptr, size, SPLICE_F_NONBLOCK);
        });
    if (offered.left_over == 0) {
      return offered.taken;
    }
    const IoResult put = put_all(buffer.subspan(offered.taken, offered.left_over));
    return put < 0 && offered.taken == 0 ? put : offered.taken + std::max<IoResult>(put, 0);
  }

  // This waits only if another writer has taken the room, and no signal ends that.
  IoResult put_all(std::span<std::byte> bytes) {
    for (std::span<std::byte> rest = bytes; !rest.empty();) {
      pollfd entry{pipe_, POLLOUT, 0};
      real::poll(&entry, nfds_t{1}, -1);
      const IoResult put = staging_.put(pipe_, rest);
      if (put < 0 && put != -EAGAIN) {
        return put;
      }
      rest = rest.subspan(std::max<IoResult>(put, 0));
    }
    return std::ssize(bytes);
  }

  IoResult send_piece(size_t most, int flags) {
    const auto take = [&](size_t room) {
      const IoResult taken = staging_.take(pipe_, room);
      return taken == -EAGAIN || taken == -EINTR ? kPipeEmpty : taken;
    };
    return send_filled(socket_, staging_.buffer(std::min(most, StagingPipe::kPiece)), take, flags);
  }

  // An error that follows some bytes is left for the next call.
  bool may_go_on() {
    return (pipe_events(POLLIN) & POLLIN) != 0 && (socket_.io.events().value_or(0) & POLLERR) == 0;
  }

  Socket& socket_;
  int pipe_;
  bool pipe_blocks_;
  StagingPipe& staging_;
};

// Its status flags, if it is a pipe that is open the right way.
std::optional<int> flags_of_pipe(int fd, int wrong_way) {
  struct stat status {};
  const int flags = real::fcntl(fd, F_GETFL);
  const bool usable = fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode) &&
                      (flags & O_ACCMODE) != wrong_way && (flags & O_PATH) == 0;
  return usable ? std::optional(flags) : std::nullopt;
}

}  // namespace

IBWSD_HOOK ssize_t sendfile(int fd, int file, off_t* offset, size_t count) noexcept {
  const auto kernel = [&] { return real::sendfile(fd, file, offset, count); };
  if (Descriptors::concerns_us(file)) [[unlikely]] {
    lose_sight_of(file, "sendfile from the socket");
  }
  if (!Descriptors::concerns_us(fd)) {
    return kernel();
  }
  const auto at_once = [&] { return real::sendfile.get()(fd, file, offset, count); };
  if (const auto sent = try_direct_call(fd, Direction::kSend, at_once, kernel)) {
    return *sent;
  }
  if (offset != nullptr && !is_writable(offset, sizeof *offset)) {
    return with_errno(-EFAULT);
  }
  const NoCancellation as_in_libc;
  bool by_kernel = false;
  const IoResult result = on_socket(fd, [&](Socket& socket) {
    const auto sent = send_by_kernel(socket, kernel);
    by_kernel = sent.has_value();
    return sent ? *sent : copy_file(socket, file, offset, count);
  });
  // The kernel's sendfile has raised SIGPIPE itself.
  return result == kAskKernel ? kernel() : finish_send(result, by_kernel ? MSG_NOSIGNAL : 0);
}

IBWSD_HOOK ssize_t sendfile64(int fd, int file, off64_t* offset, size_t count) noexcept {
  return sendfile(fd, file, offset, count);
}

IBWSD_HOOK ssize_t splice(int from, loff_t* from_offset, int to, loff_t* to_offset, size_t count,
                          unsigned flags) {
  constexpr unsigned kKnown = SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT;
  const auto kernel = [&] { return real::splice(from, from_offset, to, to_offset, count, flags); };
  const bool sends = Descriptors::concerns_us(to);
  // The kernel refuses any other such call, or has nothing to move.
  if (sends == Descriptors::concerns_us(from) || from_offset != nullptr || to_offset != nullptr ||
      count == 0 || count > SSIZE_MAX || (flags & ~kKnown) != 0) {
    return kernel();
  }
  const int fd = sends ? to : from;
  const int pipe = sends ? from : to;
  count = within_one_transfer(count);
  KernelPace::touch();
  bool by_kernel = false;
  const IoResult result = on_socket(fd, [&](Socket& socket) {
    const auto pipe_flags = flags_of_pipe(pipe, sends ? O_WRONLY : O_RDONLY);
    if (!pipe_flags) {
      return kAskKernel;
    }
    const StagingPipe::Lease staging = StagingPipe::acquire();
    if (!staging) {
      return_to_kernel(Descriptors::pin(fd), "splice, with no descriptor to spare");
      return kAskKernel;
    }
    const bool blocks = (flags & SPLICE_F_NONBLOCK) == 0 && (*pipe_flags & O_NONBLOCK) == 0;
    Splice call(socket, pipe, blocks, *staging);
    if (!sends) {
      return call.fill_pipe(fd, count);
    }
    const auto sent = call.drain_pipe_by_kernel(
        [&] { return real::splice(pipe, nullptr, fd, nullptr, count, flags | SPLICE_F_NONBLOCK); });
    by_kernel = sent.has_value();
    return sent ? *sent : call.drain_pipe(count, (flags & SPLICE_F_MORE) != 0 ? MSG_MORE : 0);
  });
  // The kernel's splice has raised SIGPIPE itself.
  return result == kAskKernel ? kernel() : finish_send(result, by_kernel ? MSG_NOSIGNAL : 0);
}

}  // namespace ibwsd

#include "tests/chaos/conversation.hpp"

#include <unistd.h>

#include <array>

namespace chaos {
namespace {

constexpr size_t kLargestCall = 128 << 10;
constexpr Clock::time_point kNever = Clock::time_point::max();

// The process has one thread.
std::array<std::byte, kLargestCall> scratch;

uint64_t key_of(uint16_t from, uint16_t to) {
  return scramble(uint64_t{from} << 16 | to);
}

}  // namespace

Conversation::Conversation(example::Socket socket, Ports ports, Board& board, uint64_t seed,
                           uint64_t longest_life_ms)
    : socket_(std::move(socket)),
      ports_(ports),
      board_(&board),
      dice_(seed),
      out_(key_of(ports.own, ports.peer)),
      in_(key_of(ports.peer, ports.own)),
      half_closes_(dice_.one_in(2)),
      round_(board.round),
      end_(dice_.after_ms(50, longest_life_ms)),
      fork_at_(dice_.one_in(6) ? dice_.after_ms(1, longest_life_ms) : kNever) {}

pollfd Conversation::prepare(Clock::time_point now) {
  if (!out_.is_concluded()) plan_traffic(now);
  const bool reads = !saw_eof_ && now >= deaf_until_;
  const auto events = static_cast<short>((reads ? POLLIN : 0) | (has_to_send() ? POLLOUT : 0));
  // POLLHUP cannot be masked.
  return {.fd = events != 0 ? socket_.fd() : -1, .events = events};
}

void Conversation::plan_traffic(Clock::time_point now) {
  const Phase phase = board_->phase;
  const bool may_end = phase == Phase::kChurn || in_.is_complete();
  if (owed_ != 0) return;
  if (phase == Phase::kDrain || (may_end && now >= end_)) {
    out_.conclude();
  } else if (phase == Phase::kSteady && !in_.is_complete()) {
    if (const uint64_t round = board_->round; std::exchange(round_, round) != round) {
      owed_ = kRoundBytes;
      answering_ = true;
    }
  } else if (now >= next_burst_) {
    // The rare large ones fill every buffer on the way.
    owed_ = dice_.one_in(400) ? dice_.between(256 << 10, 4 << 20) : dice_.between(1, 64 << 10);
    next_burst_ = dice_.after_ms(1, 500);
    if (dice_.one_in(20)) deaf_until_ = dice_.after_ms(1, 300);
  }
}

example::Status Conversation::serve(short events) {
  if ((events & ~POLLOUT) != 0 && !saw_eof_) {
    IBWSD_TRY(receive_some());
  }
  return (events & ~POLLIN) != 0 && has_to_send() ? send_some() : example::Status();
}

example::Status Conversation::send_some() {
  const size_t wanted =
      out_.is_concluded() ? kLargestCall : std::min<uint64_t>(owed_, kLargestCall);
  const std::span<const std::byte> bytes = out_.peek(std::span(scratch).first(wanted));
  const ssize_t sent = send(socket_.fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (sent < 0 && errno == EAGAIN) return {};
  if (sent < 0) return fault(ibwsd::error_text("send", errno));
  out_.advance(sent);
  board_->bytes_sent += sent;
  if (!out_.is_concluded()) owed_ -= sent;
  if (owed_ == 0 && std::exchange(answering_, false)) ++board_->rounds_answered;
  if (out_.is_complete() && half_closes_) {
    ++board_->half_closes;
    if (shutdown(socket_.fd(), SHUT_WR) != 0) return fault(ibwsd::error_text("shutdown", errno));
  }
  return {};
}

example::Status Conversation::receive_some() {
  const size_t room = dice_.one_in(4) ? dice_.between(1, kLargestCall) : kLargestCall;
  const ssize_t received = recv(socket_.fd(), scratch.data(), room, 0);
  if (received < 0 && errno == EAGAIN) return {};
  if (received < 0) return fault(ibwsd::error_text("recv", errno));
  if (received == 0) {
    saw_eof_ = true;
    if (!in_.is_complete()) return fault("end of file before the last byte");
    return {};
  }
  if (!in_.check(std::span(scratch).first(received))) return fault("a wrong byte");
  board_->bytes_received += received;
  // Goes on sending for a while to a peer that has finished.
  if (in_.is_complete()) end_ = std::min(end_, dice_.after_ms(1, 200));
  return {};
}

// An end that does not half-close leaves without waiting for the peer to read, or to close.
bool Conversation::is_over() const {
  return out_.is_complete() && in_.is_complete() && (saw_eof_ || !half_closes_);
}

bool Conversation::wants_to_fork(Clock::time_point now) {
  if (now < fork_at_ || board_->phase != Phase::kChurn) return false;
  fork_at_ = dice_.one_in(2) ? dice_.after_ms(1, 1000) : kNever;
  return true;
}

// With the time, since one process's exit makes its peers fail in turn.
example::Failure Conversation::fault(const std::string& what) const {
  const std::chrono::nanoseconds now = Clock::now().time_since_epoch();
  return example::make_error(EIO, describe() + ": " + what + ", at " + std::to_string(now.count()));
}

std::string Conversation::describe() const {
  const auto progress = [](const Script& script) {
    return std::to_string(script.offset()) + (script.is_complete() ? " (all)" : "");
  };
  return "process " + std::to_string(getpid()) + ", port " + std::to_string(ports_.own) + " to " +
         std::to_string(ports_.peer) + ", sent " + progress(out_) +
         (has_to_send() ? " with more to send" : "") +
         (out_.is_complete() && half_closes_ ? " and shut down" : "") + ", received " +
         progress(in_) + (saw_eof_ ? " and end of file" : "");
}

}  // namespace chaos

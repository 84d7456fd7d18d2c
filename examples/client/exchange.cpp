#include "examples/client/exchange.hpp"

#include <poll.h>

#include <algorithm>
#include <climits>

#include "examples/client/pattern.hpp"

namespace example {

namespace {

constexpr size_t kReceiveBufferSize = 256 * 1024;

bool should_retry() {
  return errno == EAGAIN || errno == EINTR;
}

}  // namespace

Exchange::Exchange(const ClientOptions& options, Socket socket)
    : options_(options),
      socket_(std::move(socket)),
      meter_(options, start_),
      outgoing_(options.message_size),
      incoming_(kReceiveBufferSize) {}

Status Exchange::run(const std::atomic<bool>& stop) {
  while (!saw_end_) {
    const Clock::time_point now = Clock::now();
    if (now >= meter_.next_report()) meter_.print_report(now);

    if (!shut_down_ && unsent_.empty()) {
      if (stop || reached_limit(now)) {
        if (shutdown(socket_.fd(), SHUT_WR) != 0) return os_error("shutdown");
        shut_down_ = true;
      } else if (!options_.ping_pong || in_flight_.empty()) {
        begin_message(now);
      }
    }
    IBWSD_TRY(send_some());

    auto ready = IBWSD_TRY(wait(now));
    if ((ready & ~POLLOUT) != 0) {
      IBWSD_TRY(receive_some());
    } else if (now >= stall_deadline()) {
      return make_error(ETIMEDOUT, "timed out with " + std::to_string(received_) + " of " +
                                       std::to_string(sent_) + " bytes echoed");
    }
  }
  meter_.print_summary();
  return {};
}

bool Exchange::reached_limit(Clock::time_point now) const {
  return sent_ == options_.total_bytes || (options_.duration && now - start_ >= *options_.duration);
}

void Exchange::begin_message(Clock::time_point now) {
  const uint64_t left = options_.total_bytes.value_or(UINT64_MAX) - sent_;
  unsent_ = std::span(outgoing_).first(std::min(options_.message_size, left));
  fill_pattern(unsent_, sent_);
  in_flight_.push_back({sent_ + unsent_.size(), now});
}

Status Exchange::send_some() {
  if (unsent_.empty()) return {};
  const ssize_t count =
      send(socket_.fd(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count < 0) return should_retry() ? Status() : os_error("send");
  unsent_ = unsent_.subspan(count);
  sent_ += count;
  return {};
}

Status Exchange::receive_some() {
  const ssize_t count = recv(socket_.fd(), incoming_.data(), incoming_.size(), MSG_DONTWAIT);
  if (count < 0) return should_retry() ? Status() : os_error("recv");
  if (count == 0) {
    saw_end_ = true;
    if (shut_down_ && received_ == sent_) return {};
    return make_error(ECONNRESET, "the server closed after echoing " + std::to_string(received_) +
                                      " of " + std::to_string(sent_) + " bytes");
  }

  const Clock::time_point now = Clock::now();
  if (received_ + count > sent_)
    return make_error(EPROTO, "the server sent more bytes than it was sent");
  IBWSD_TRY(check_pattern(std::span(incoming_).first(count), received_));
  received_ += count;
  meter_.count_echo(count, now);
  for (; !in_flight_.empty() && in_flight_.front().end_offset <= received_;
       in_flight_.pop_front()) {
    meter_.count_round_trip(now - in_flight_.front().began);
  }
  return {};
}

Result<short> Exchange::wait(Clock::time_point now) {
  const bool has_more = !unsent_.empty() || (!options_.ping_pong && !shut_down_);
  pollfd entry{.fd = socket_.fd(), .events = static_cast<short>(POLLIN | (has_more ? POLLOUT : 0))};
  const auto patience = std::min(meter_.next_report(), stall_deadline()) - now;
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(patience).count();
  if (poll(&entry, 1, static_cast<int>(std::clamp<int64_t>(timeout, 0, INT_MAX))) < 0 &&
      errno != EINTR) {
    return os_error("poll");
  }
  return entry.revents;
}

Clock::time_point Exchange::stall_deadline() const {
  return options_.stall_limit ? meter_.last_echo() + *options_.stall_limit
                              : Clock::time_point::max();
}

}  // namespace example

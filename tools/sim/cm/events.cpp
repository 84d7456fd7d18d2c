#include "tools/sim/cm/events.hpp"

#include <poll.h>

#include <string>

namespace ibwsd::sim {

EventChannel::EventChannel(EventLoop& loop, Descriptor pipe, uint8_t host,
                           std::function<void()> on_close)
    : pipe_(std::move(pipe)), watch_(loop, pipe_.get(), std::move(on_close)), host_(host) {}

bool EventChannel::is_closed() const {
  pollfd state{.fd = pipe_.get()};
  return poll(&state, 1, 0) > 0;
}

void EventChannel::push(const CmEvent& event) {
  events_.push_back(event);
  update_pipe();
}

std::optional<CmEvent> EventChannel::pop() {
  byte_written_ = false;
  if (events_.empty()) return std::nullopt;
  const CmEvent event = events_.front();
  events_.pop_front();
  update_pipe();
  return event;
}

std::list<CmEvent> EventChannel::extract(uint32_t owner) {
  std::list<CmEvent> extracted;
  for (auto next = events_.begin(); next != events_.end();) {
    const auto event = next++;
    if (event->owner == owner) extracted.splice(extracted.end(), events_, event);
  }
  update_pipe();
  return extracted;
}

void EventChannel::update_pipe() {
  char byte = 0;
  if (!events_.empty() && !byte_written_) {
    byte_written_ = write(pipe_.get(), &byte, 1) == 1;
  } else if (events_.empty() && byte_written_) {
    // Keeping a read end open would hide the program's close, so borrow one.
    const std::string path = "/proc/self/fd/" + std::to_string(pipe_.get());
    const Descriptor reader(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    // If the byte is gone, a reader has it and will call pop().
    byte_written_ = read(reader.get(), &byte, 1) != 1;
  }
}

}  // namespace ibwsd::sim

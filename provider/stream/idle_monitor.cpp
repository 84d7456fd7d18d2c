#include "provider/stream/idle_monitor.hpp"

#include "provider/stream/stream.hpp"

namespace ibwsd {

bool IdleMonitor::rest() {
  const Sender& sender = stream_.sender_;
  const Receiver& receiver = stream_.receiver_;
  input_ignored_ = receiver.consumed() < std::exchange(received_at_rest_, receiver.received());
  // Data wakes nobody in a process that does not wait for it through the library, but this does.
  if (sender.consumed() < std::exchange(written_at_rest_, sender.written())) {
    probe_peer();
  }
  was_busy_ = std::exchange(traffic_at_rest_, stream_.traffic()) != stream_.traffic();
  if (was_busy_ || !stream_.offloaded()) {
    return was_busy_;
  }
  const bool may_ask = stream_.carries_records() && !stream_.closer_.closed();
  // The peer shrinks only a ring that it knows to be empty.
  if (may_ask && stream_.credit_sent_ != receiver.consumed()) {
    send_idle();
  }
  if (stream_.sizer_.may_shrink()) {
    stream_.sizer_.shrink(may_ask);
  }
  return false;
}

void IdleMonitor::send_idle() {
  stream_.credit_sent_ = stream_.receiver_.consumed();
  stream_.link_->send_record(record::Idle{.consumed = stream_.credit_sent_});
}

void IdleMonitor::probe_peer() {
  if (stream_.carries_records() && !stream_.link_->backed_up()) {
    stream_.link_->send_record(record::Probe{});
  }
}

const char* IdleMonitor::handle(const record::Probe& /*probe*/) {
  if (stream_.receiver_.on_link() && !stream_.link_->backed_up()) {
    send_idle();
  }
  return nullptr;
}

}  // namespace ibwsd

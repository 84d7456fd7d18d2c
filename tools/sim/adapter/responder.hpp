#pragma once

#include <optional>

#include "tools/sim/adapter/inbox.hpp"
#include "tools/sim/adapter/receive_queue.hpp"

namespace ibwsd::sim {

class QueuePair;

// A QP's receiving half: it places the packets of the inbox, and answers reads.
class Responder {
 public:
  Responder(Process& process, QueuePair& qp);

  // Makes the inbox. Returns an errno value, or zero.
  int open();
  // Null unless packets may still arrive.
  const InboxReader* open_inbox() const { return inbox_ && !closed_ ? &*inbox_ : nullptr; }
  void set_watched(bool watched);

  // False if a packet was bad, which must take the QP to the error state.
  bool place_packets();
  // Places what has been acknowledged, and takes no more.
  void close();
  // Completes the QP's own receives as flushed.
  void flush();
  void reset();

 private:
  bool place(const PacketHeader& header, std::span<const std::byte> data);
  bool place_write(const PacketHeader& header, std::span<const std::byte> data);
  bool place_send(const PacketHeader& header, std::span<const std::byte> data);
  bool take_receive();
  void complete_receive(const PacketHeader& header, ibv_wc_opcode opcode);
  void fail_receive(ibv_wc_status status);
  bool answer_read();

  Process& process_;
  QueuePair& qp_;
  std::optional<InboxReader> inbox_;
  bool closed_ = false;
  bool broken_ = false;
  uint64_t receives_taken_ = 0;
  ReceiveQueue::Receive receive_;
  bool holds_receive_ = false;

  std::optional<ibv_sge> read_;
  uint32_t read_bytes_sent_ = 0;
  Timer read_timer_;
};

}  // namespace ibwsd::sim

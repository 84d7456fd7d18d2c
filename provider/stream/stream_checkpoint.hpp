#pragma once

#include "provider/stream/stream.hpp"
#include "provider/support/codec.hpp"

namespace ibwsd {

// Says what another holder needs to go on with a stream, as if its link had failed just then.
//
// A checkpoint is a small state, some windows of bytes and a word that follows the reads. The
// stream has it saved by Anchor::commit(), and its owner saves it after each event. What a killed
// or stopped owner did since then, the word and the kernel's counts tell.
class StreamCheckpoint {
 public:
  // The explored schedules fail if save() ever needs more.
  static constexpr size_t kLargestState = 304;
  enum Window : uint8_t { kKept, kUnread, kBacklog, kStaged, kWindows };
  struct Remains {
    std::span<SavedWindow> windows;
    uint64_t consumed;     // The word.
    uint64_t anchor_sent;  // These two are the kernel's counts, in which a FIN is a byte.
    uint64_t anchor_read;
    bool anchor_ended;  // It has had a FIN or a reset.
  };

  explicit StreamCheckpoint(Stream& stream) : stream_(stream) {}

  // False if no other holder could go on.
  bool save(Encoder& encoder);
  ByteWindow window(Window which) const;
  // While this holds, the moving of bytes changes only the word and kKept.
  bool is_settled() const {
    return stream_.receiver_.on_ring() && stream_.can_move() && !stream_.moving() &&
           !stream_.over() && !stream_.last_unread_;
  }
  // Another holder may go on although this process lives, and may continue. A call that waits in a
  // rendezvous would not learn how much of its buffer the peer has read.
  bool may_be_superseded() const { return !stream_.sender_.rndv_call_waits(); }

  // For a new stream.
  void recover(Decoder& decoder, const Remains& remains);

 private:
  // What is saved of the link, which the next owner does not have.
  struct LinkState {
    bool attached = false;
    bool sends = false;
    Receiver::LinkEnd end = Receiver::LinkEnd::kFault;
  };

  void fields(auto& codec, LinkState& link);

  Stream& stream_;
};

}  // namespace ibwsd

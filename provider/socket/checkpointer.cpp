#include "provider/socket/checkpointer.hpp"

#include "provider/socket/socket.hpp"
#include "provider/support/cancellation.hpp"
#include "provider/support/codec.hpp"
#include "provider/support/own_stack.hpp"

namespace ibwsd {

void Checkpointer::start(OwnerRecord& record) {
  if (record_ == nullptr) {
    record_ = &record;
    keeps_leftover_ = false;
    socket_.stream()->on_shared(&record.checkpoint().consumed);
    socket_.mutex.set_observer(this);
  }
  record.enter();
  invalidate();
}

void Checkpointer::stop() {
  if (record_ != nullptr && record_->mine()) {
    invalidate();
    record_->keep_bytes({});
  }
  record_ = nullptr;
  socket_.mutex.set_observer(nullptr);
}

bool Checkpointer::is_settled() const {
  return socket_.driver.steady() && socket_.stream()->is_settled();
}

// Only a holder makes another, so a process that is alone need not keep others out.
void Checkpointer::on_locked() noexcept NO_THREAD_SAFETY_ANALYSIS {
  const bool alone = !socket_.ownership.has_other_holders();
  if (!(alone ? record_->mine() : record_->enter())) [[unlikely]] {
    on_own_stack([this]() NO_THREAD_SAFETY_ANALYSIS {
      const NoCancellation no_cancellation;
      try {
        socket_.ownership.on_superseded();
      } catch (const std::bad_alloc&) {
        return;  // The next hold of the lock tries again.
      }
    });
  } else if (record_->checkpoint().valid && (alone || !is_settled())) {
    invalidate();
  }
}

void Checkpointer::before_unlock() noexcept NO_THREAD_SAFETY_ANALYSIS {
  if (socket_.ownership.has_other_holders()) {
    update();
  }
  record_->leave(record_->checkpoint().valid && socket_.stream()->may_be_superseded());
}

void Checkpointer::update() {
  if (record_ == nullptr) {
    return;
  }
  OwnerRecord::Checkpoint& checkpoint = record_->checkpoint();
  checkpoint.written = socket_.stream()->sender().written();
  checkpoint.owner_waits = record_->waiting();
  if (!checkpoint.valid || !is_settled()) [[unlikely]] {
    invalidate();
    checkpoint.valid = on_own_stack([this]() NO_THREAD_SAFETY_ANALYSIS { return save(); });
  }
}

bool Checkpointer::save() {
  Stream& stream = *socket_.stream();
  const std::span<const std::byte> leftover = stream.receiver().leftover();
  if (!keeps_leftover_ && !leftover.empty()) {
    const NoCancellation no_cancellation;
    keeps_leftover_ = record_->keep_bytes(leftover);
  }
  OwnerRecord::Checkpoint& checkpoint = record_->checkpoint();
  checkpoint.consumed = stream.receiver().consumed();
  checkpoint.owner_holds = socket_.ownership.holding();
  Encoder encoder(checkpoint.state);
  socket_.anchor.options().fields(socket_.anchor.fd(), encoder);
  socket_.held.fields(encoder);
  return stream.save_checkpoint(encoder) && (keeps_leftover_ || leftover.empty());
}

void Checkpointer::recover(OwnerRecord& record) {
  const OwnerRecord::Checkpoint& checkpoint = record.checkpoint();
  Decoder decoder(checkpoint.state);
  socket_.anchor.options().fields(socket_.anchor.fd(), decoder);
  socket_.anchor.resume_options();
  socket_.held.fields(decoder);
  socket_.stream()->recover(decoder, checkpoint.consumed, checkpoint.written, record.bytes());
}

}  // namespace ibwsd

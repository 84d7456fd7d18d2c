#pragma once

#include <string>

#include "tests/provider/stream/saved_stream.hpp"

namespace ibwsd::test {

struct Options {
  size_t anchor_buffer = 1 << 16;
  size_t link_depth = 8;
  bool strict = false;
  std::optional<Role> lenient;  // This end is not strict all the same.
  // Drop the stream once the kernel can take over, and go on with the bare anchor.
  bool hands_over = false;
  // Further links that the stream may move to, in turn.
  size_t rails = 0;
  bool anchor_blocked = false;
  // Probe the anchor at any time during a move, and not only when no rail is left.
  bool impatient = true;
  // Writes and reads are large blocking ones: after EAGAIN, the next call is the same one.
  bool uses_rndv = false;
  bool shared = false;        // Other processes hold both sockets.
  bool corked = false;        // TCP_CORK is on, and stays on.
  bool clears_marks = false;  // A firewall on the anchor's route clears TCP's urgent flag.
  // Once both streams are back on the anchor, new ones take their place and set up the next link.
  bool sets_up_again = false;
  // The programs write only bytes that a sign may begin with, in the order that this picks.
  std::optional<uint32_t> mimics_signs;
  Proof::Order order = Proof::Order::kClientFirst;
};

// What happens to an end without its program's doing.
enum class Event : uint8_t {
  kLand,
  kPoll,
  kAcknowledge,
  kTransmit,
  kAnchorReady,
  kEnd,
  kFail,
  kSwitch,  // To a later link: this one is lost, or the peer has spoken there.
  kFallbackProbe,
  kSetUpAgain,  // For the client.
};
inline constexpr std::array kEvents{
    Event::kLand, Event::kPoll, Event::kAcknowledge, Event::kTransmit,      Event::kAnchorReady,
    Event::kEnd,  Event::kFail, Event::kSwitch,      Event::kFallbackProbe, Event::kSetUpAgain};

// A stream, driven as Socket and PathManager drive it, and a program that writes a pattern and
// checks all that it reads against the peer's.
class End {
 public:
  static constexpr size_t kLargestCall = 100'003;

  End(Wire& wire, End& peer, Role role, const Options& options);
  End(const End&) = delete;
  ~End();

  static Token token(uint8_t first);
  static Secrets secrets_of(Role role, size_t link = 0);

  void start_proof() { stream->start_proof(options_.order); }

  // This and read() give -EINTR if the owner lost the stream before it had moved a byte.
  IoResult write(size_t size, bool gather = false);
  // Adds to a batch, for which the caller has seen to the room.
  void append(size_t size);
  IoResult read(size_t size = kLargestCall, bool peek = false);
  void cancel_rndv();
  bool rndv_receives() const { return rndv_receiving_.transfer.has_value(); }
  bool uses_rndv() const { return rndv_sending_.transfer.has_value(); }
  void shut_down();
  void close(bool abortive = false);
  void leave(bool refill = false);
  // Goes to the next link of its own accord, as for a failback.
  void move_on();
  void announce_exit(ExitKind kind = ExitKind::kExit);
  void cancel_exit();
  void die();
  void kill();
  // Passes the state to a new stream, as to another process.
  void spill();
  // A new stream goes on from a checkpoint, as this one's process is killed or stopped.
  enum class Fate : uint8_t {
    kKilled,
    kStopped,
    kStoppedAndContinued,  // It goes on with its call, and uses its link until a commit fails.
  };
  bool can_be_taken_over() const { return !uses_rndv() && !rndv_receives(); }
  void take_over(Fate how);

  bool can(Event event) const;
  void run(Event event, size_t segment = SIZE_MAX);
  bool tick();
  void end_link(bool fault);
  void follow(bool only_bytes_moved = false);
  void describe(Digest& digest);

  FakeAnchor anchor;
  std::array<FakeLink, 3> links;
  FakeLink& link = links[0];
  FakeLink* current = &link;
  Stream* stream = nullptr;
  uint64_t written = 0;
  uint64_t received = 0;
  uint64_t offered = 0;  // The peer may have read these, whether or not `written` counts them.
  bool closed = false;
  // It was killed, and before a close had returned.
  bool killed_early = false;
  bool saw_end = false;
  // Where the program first saw the end, and the first error that any of its calls gave.
  uint64_t end_offset = 0;
  int error = 0;
  // The events that would have woken a sleeper.
  uint32_t wakes = 0;
  // Unless this is 0, the owner meets its fate just before so many more commits and effects. It
  // then ends its call in vain, which shows how many of the call's bytes count.
  int fuse = 0;
  Fate fate = Fate::kKilled;
  std::string violation;
  std::string failure;

 private:
  // A call that waits for a rendezvous to end.
  struct Call {
    std::vector<std::byte> buffer;
    std::optional<Transfer> transfer;
  };

  IoResult rndv_send(size_t size);
  IoResult rndv_receive(size_t size);
  std::span<const std::byte> pattern(bool from_client, uint64_t offset, size_t size) const;
  void check_read(std::span<const std::byte> bytes);
  std::span<std::byte> storage() { return storage_[stopped_stream_ != nullptr ? 1 : 0]; }
  void make_stream(uint64_t sent = 0, uint64_t read = 0);
  void renew_stream();
  bool awaits_link() const;
  void attach_next();
  void drop_stream();
  void recover();
  void burn_fuse();
  std::span<FakeLink> own_links();
  void close_links();
  void stop_link();
  void lose_link();
  FakeLink* next_link() const;
  void switch_to(FakeLink& next);
  IoResult note(IoResult result);

  End& peer_;
  Role role_;
  Options options_;
  bool fallback_probe_sent_ = false;
  Call rndv_sending_;
  Call rndv_receiving_;
  SavedStream saved_;
  Stream* stopped_stream_ = nullptr;  // The peer may still write into its ring.
  alignas(Stream) std::array<std::array<std::byte, sizeof(Stream)>, 2> storage_;
};

}  // namespace ibwsd::test

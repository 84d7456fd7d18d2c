#pragma once

#include <string>

#include "tests/provider/stream/fakes.hpp"

namespace ibwsd::test {

struct Options {
  size_t anchor_buffer = 1 << 16;
  size_t link_depth = 8;
  bool strict = false;
  // Drop the stream once it is plain, and go on with the bare anchor.
  bool hands_over = false;
};

// What happens to an end without its program's doing.
enum class Event : uint8_t { kLand, kPoll, kAcknowledge, kTransmit, kAnchorReady, kEnd, kFail };
inline constexpr std::array kEvents{Event::kLand,     Event::kPoll,        Event::kAcknowledge,
                                    Event::kTransmit, Event::kAnchorReady, Event::kEnd,
                                    Event::kFail};

// A stream, driven as Connection drives it, and a program that writes a pattern and checks all that
// it reads against the peer's.
class End {
 public:
  static constexpr size_t kLargestCall = 100'003;

  End(Wire& wire, End& peer, Role role, const Options& options);
  End(const End&) = delete;
  ~End() { drop_stream(); }

  static Token token(uint8_t first);
  static Secrets secrets_of(Role role);

  IoResult write(size_t size, bool gather = false);
  IoResult read(size_t size = kLargestCall, bool peek = false);
  void shut_down();
  void close(bool abortive = false);
  void leave(bool refill = false);
  void say_farewell();
  void take_back_farewell();
  void die();
  // Passes the state to a new stream, as to another process.
  void spill();

  bool can(Event event) const;
  void run(Event event, size_t segment = SIZE_MAX);
  bool tick();
  void end_link(bool fault);
  void follow();
  void describe(Digest& digest);

  FakeAnchor anchor;
  FakeLink link;
  Stream* stream = nullptr;
  uint64_t written = 0;
  uint64_t received = 0;
  bool closed = false;
  bool saw_end = false;
  // Where the program first saw the end, and the first error that any of its calls gave.
  uint64_t end_offset = 0;
  int error = 0;
  // The events that would have woken a sleeper.
  uint32_t wakes = 0;
  std::string violation;
  std::string failure;

 private:
  void make_stream();
  void drop_stream();
  IoResult note(IoResult result);

  Role role_;
  Options options_;
  alignas(Stream) std::array<std::byte, sizeof(Stream)> storage_;
};

}  // namespace ibwsd::test

#pragma once

#include "tests/provider/stream/end.hpp"

namespace ibwsd::test {

// One call of a program, or one stroke of fate.
struct Step {
  enum class Kind : uint8_t {
    kWrite,  // Blocks until `size` bytes are written, or an error comes.
    kRead,   // The same, or the end.
    kShutDown,
    kClose,
    kLeave,
    kRefill,
    kMove,
    kSpill,    // Waits until there is no link.
    kExiting,  // This and the next are followed by one of the two after, which await delivery.
    kExec,
    kExit,
    kTakeBack,
    kKill,
    kCut,
    kRndvCancel,
    kStarve,  // Each link has memory for only `size` more rings.
    kPause,   // The peer and the network stand still for `size` ticks.
    // Another holder goes on. The first two come between the owner's calls and events, but not
    // while a call waits in a rendezvous. The others come at any point within the next of them, one
    // for each End::Fate.
    kOwnerKilled,
    kOwnerStopped,
    kOwnerDoomed,
    kOwnerHalted,
    kOwnerDelayed,
  };

  Kind kind;
  size_t size = 0;
};

struct Thread {
  Role role;
  std::vector<Step> steps;
  size_t next = 0;
  uint32_t sleeps_for = 0;
};

// Two ends and their programs' threads. A schedule is a sequence of moves.
class World {
 public:
  // Below kEventMoves, an end's event; from there on, a thread's step.
  using Move = uint8_t;
  static constexpr Move kEventMoves = 2 * kEvents.size();
  // Lets a doomed owner get one commit or effect further.
  static constexpr Move kLengthenFuse = 31;

  explicit World(const Options& options = {})
      : client(wire_, server, Role::kClient, options),
        server(wire_, client, Role::kServer, options) {}

  // Runs events until there is none, but for those in `held`. No time passes.
  void settle(std::initializer_list<Event> held = {});
  void pass_ticks(int count);
  void offload();

  // When nothing else can happen, time passes. Empty if that does not help either.
  void find_moves(std::vector<Move>& moves);
  // `amount` bounds a segment, a read or a write.
  void make(Move move, size_t amount = SIZE_MAX);
  std::string name(Move move) const;
  uint64_t digest();
  // What is wrong with the world, once no move is left.
  std::string find_hang() const;

 private:
  Wire wire_;

 public:
  End client;
  End server;
  std::vector<Thread> threads;

 private:
  End& end_of(Role role) { return role == Role::kClient ? client : server; }
  End& end_of(Move move) { return move % 2 == 0 ? client : server; }
  End& mover_of(Move move) {
    return move < kEventMoves ? end_of(move) : end_of(threads[move - kEventMoves].role);
  }
  End* doomed() { return client.fuse > 0 ? &client : server.fuse > 0 ? &server : nullptr; }
  void keep_moves_of_doomed(std::vector<Move>& moves);
  bool can_step(const Thread& thread);
  void step(Thread& thread, size_t amount);
  void wake_threads();
};

}  // namespace ibwsd::test

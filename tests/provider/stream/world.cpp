#include "tests/provider/stream/world.hpp"

namespace ibwsd::test {

namespace {

using Kind = Step::Kind;

Kind next_kind(const Thread& thread) {
  return thread.steps[thread.next].kind;
}

bool awaits_delivery(const Thread& thread) {
  const Kind last = thread.next > 0 ? thread.steps[thread.next - 1].kind : Kind::kPause;
  return last == Kind::kExiting || last == Kind::kExec;
}

}  // namespace

void World::settle(std::initializer_list<Event> held) {
  for (bool moved = true; std::exchange(moved, false);) {
    for (const Event event : kEvents) {
      const bool is_held = std::find(held.begin(), held.end(), event) != held.end();
      for (End* end : {&client, &server}) {
        for (; !is_held && end->can(event); moved = true) {
          end->run(event);
        }
      }
    }
  }
}

void World::pass_ticks(int count) {
  for (settle(); count > 0; --count) {
    client.tick();
    server.tick();
    settle();
  }
}

void World::offload() {
  client.start_proof();
  settle();
}

void World::wake_threads() {
  for (Thread& thread : threads) {
    if ((thread.sleeps_for & end_of(thread.role).wakes) != 0) {
      thread.sleeps_for = 0;
    }
  }
  client.wakes = server.wakes = 0;
}

bool World::can_step(const Thread& thread) {
  if (thread.next == thread.steps.size() || thread.sleeps_for != 0) {
    return false;
  }
  Stream* const stream = end_of(thread.role).stream;
  const Kind kind = next_kind(thread);
  if (stream != nullptr && awaits_delivery(thread)) {
    const int fuse = std::exchange(end_of(thread.role).fuse, 0);
    const bool delivered = stream->delivered();
    end_of(thread.role).fuse = fuse;
    return delivered;
  }
  if (kind == Kind::kOwnerKilled || kind == Kind::kOwnerStopped) {
    const End& end = end_of(thread.role);
    return end.closed || end.can_be_taken_over();
  }
  return stream == nullptr || kind != Kind::kSpill || !stream->has_link();
}

// Whatever else could happen first could also have happened before the owner was doomed.
void World::keep_moves_of_doomed(std::vector<Move>& moves) {
  constexpr int kLongestFuse = 12;
  const End* const end = doomed();
  const auto is_others = [&](Move move) { return &mover_of(move) != end; };
  if (end != nullptr && !std::ranges::all_of(moves, is_others)) {
    std::erase_if(moves, is_others);
    if (end->fuse < kLongestFuse) {
      moves.push_back(kLengthenFuse);
    }
  }
}

void World::find_moves(std::vector<Move>& moves) {
  constexpr int kLongestSilence = 600;
  moves.clear();
  for (int ticks = 0; ticks < kLongestSilence; ++ticks) {
    wake_threads();
    const auto move_count = static_cast<Move>(kEventMoves + threads.size());
    for (Move move = 0; move < move_count; ++move) {
      if (move < kEventMoves ? end_of(move).can(kEvents[move / 2])
                             : can_step(threads[move - kEventMoves])) {
        moves.push_back(move);
      }
    }
    if (!moves.empty()) {
      return keep_moves_of_doomed(moves);
    }
    // The next set-up waits for a doomed owner's end, which may never come.
    const bool spared = std::exchange(client.fuse, 0) + std::exchange(server.fuse, 0) > 0;
    const bool client_ticked = client.tick();
    if (!server.tick() && !client_ticked && !spared) {
      break;
    }
  }
  for (size_t i = 0; i < threads.size(); ++i) {
    if (awaits_delivery(threads[i])) {
      moves.push_back(static_cast<Move>(kEventMoves + i));
    }
  }
}

void World::make(Move move, size_t amount) {
  if (move == kLengthenFuse) {
    ++doomed()->fuse;
    return;
  }
  End& end = mover_of(move);
  const bool was_doomed = end.fuse > 0;
  const bool moves_bytes =
      move >= kEventMoves && next_kind(threads[move - kEventMoves]) <= Kind::kRead;
  move < kEventMoves ? end.run(kEvents[move / 2], amount)
                     : step(threads[move - kEventMoves], amount);
  // A call that moves no bytes cannot tell whether it had any effect, and is repeated.
  if (end.anchor.fenced && move >= kEventMoves && !moves_bytes) {
    --threads[move - kEventMoves].next;
  }
  if (end.anchor.fenced || (was_doomed && end.fuse > 0)) {
    end.take_over(end.fate);
  }
}

void World::step(Thread& thread, size_t amount) {
  End& end = end_of(thread.role);
  Step& now = thread.steps[thread.next++];
  // A process that ends its socket is its last holder.
  if (end.closed || now.kind == Kind::kClose || now.kind == Kind::kKill ||
      (now.kind >= Kind::kExiting && now.kind <= Kind::kTakeBack)) {
    end.fuse = 0;
  }
  if (end.closed && now.kind != Kind::kCut && now.kind != Kind::kPause && now.kind != Kind::kKill) {
    return;
  }
  switch (now.kind) {
    case Kind::kWrite:
    case Kind::kRead: {
      const size_t size = std::min(now.size, amount);
      const bool reads = now.kind == Kind::kRead;
      const IoResult done = reads ? end.read(size) : end.write(size);
      now.size -= std::max<IoResult>(done, 0);
      thread.next -= done == -EAGAIN || done == -EINTR || (done > 0 && now.size > 0) ? 1 : 0;
      wake_threads();
      if (done == -EAGAIN) {
        thread.sleeps_for = (reads ? kReadable | POLLRDHUP : kWritable) | POLLERR | POLLHUP;
      }
      return;
    }
    case Kind::kShutDown:
      return end.shut_down();
    case Kind::kClose:
      return end.close();
    case Kind::kLeave:
    case Kind::kRefill:
      return end.leave(now.kind == Kind::kRefill);
    case Kind::kMove:
      return end.move_on();
    case Kind::kSpill:
      return end.spill();
    case Kind::kOwnerKilled:
    case Kind::kOwnerStopped:
      return end.take_over(now.kind == Kind::kOwnerKilled ? End::Fate::kKilled
                                                          : End::Fate::kStopped);
    case Kind::kOwnerDoomed:
    case Kind::kOwnerHalted:
    case Kind::kOwnerDelayed:
      end.fate = End::Fate(uint8_t(now.kind) - uint8_t(Kind::kOwnerDoomed));
      end.fuse = 1;
      return;
    case Kind::kExiting:
      return end.announce_exit();
    case Kind::kExec:
      return end.announce_exit(ExitKind::kExec);
    case Kind::kTakeBack:
      return end.cancel_exit();
    case Kind::kExit:
      // What is not delivered in time is left to a relay, which closes the stream.
      return end.stream == nullptr || end.stream->delivered() ? end.die() : end.close();
    case Kind::kKill:
      end.wakes = kAnyEvent;
      return end.kill();
    case Kind::kCut:
      return end.current->cut();
    case Kind::kRndvCancel:
      return end.cancel_rndv();
    case Kind::kStarve:
      for (FakeLink& link : end.links) {
        link.allocations_left = static_cast<int>(now.size);
      }
      return;
    case Kind::kPause:
      while (now.size > 0 && end.tick()) {
        --now.size;
      }
      now.size = 0;
      return;
  }
}

std::string World::name(Move move) const {
  constexpr std::array kEventNames{"land", "poll", "ack",    "transmit", "ready",
                                   "end",  "fail", "switch", "probe",    "set-up"};
  constexpr std::array kStepNames{
      "WRITE",         "READ",         "SHUTDOWN",     "CLOSE",        "LEAVE", "REFILL",
      "MOVE",          "SPILL",        "EXITING",      "EXEC",         "EXIT",  "TAKE_BACK",
      "KILL",          "CUT",          "RNDV_CANCEL",  "STARVE",       "PAUSE", "OWNER_KILLED",
      "OWNER_STOPPED", "OWNER_DOOMED", "OWNER_HALTED", "OWNER_DELAYED"};
  if (move == kLengthenFuse) {
    return "later";
  }
  if (move < kEventMoves) {
    return std::string(move % 2 == 0 ? "c." : "s.") + kEventNames[move / 2];
  }
  const Thread& thread = threads[move - kEventMoves];
  return std::string(thread.role == Role::kClient ? "c." : "s.") +
         kStepNames[static_cast<size_t>(next_kind(thread))];
}

uint64_t World::digest() {
  Digest digest;
  client.describe(digest);
  server.describe(digest);
  for (const Thread& thread : threads) {
    digest.add(thread.next, thread.sleeps_for);
  }
  return digest.value;
}

std::string World::find_hang() const {
  for (size_t i = 0; i < threads.size(); ++i) {
    if (threads[i].next < threads[i].steps.size()) {
      return "hangs in " + name(static_cast<Move>(kEventMoves + i));
    }
  }
  // If only the acknowledgement of a close is lost, its repeat waits for the anchor's route.
  const auto lingers = [](const End& end) {
    return end.closed && end.stream != nullptr && !end.anchor.blocked;
  };
  return lingers(client) || lingers(server) ? "a closed stream is never released" : "";
}

}  // namespace ibwsd::test

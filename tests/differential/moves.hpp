// Ordinary things for a program to do that make ibwsd move a stream, and that TCP does not notice.
#pragma once

#include <sys/types.h>

#include <functional>

#include "tests/differential/calls.hpp"

namespace differential {

// What a child did with an end.
struct ChildReport {
  Outcome apply_to(End& end) const {
    end.sent = sent;
    end.received = received;
    return outcome;
  }

  Outcome outcome;
  uint64_t sent;
  uint64_t received;
};

void await_success(pid_t child, const char* name);
// Runs the call in a child, which then exits, with or without closing the socket.
Outcome in_child(End& end, bool closes, const std::function<Outcome(End&)>& call);
// The parent exits, and the caller goes on in the child.
void daemonise();
void open_with_stdio(const End& end);
// Gives the descriptor that came back.
int pass_over_unix_socket(const End& end);
void set_cable(int port, bool plugged);

// Exchanges bytes both ways until the kernel no longer sees them. Nothing may be unread.
void await_offload(Pair& pair);

}  // namespace differential

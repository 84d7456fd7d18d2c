#include "tests/differential/heir.hpp"
#include "tests/differential/moves.hpp"
#include "tests/differential/report.hpp"
#include "tests/differential/sequence.hpp"

namespace differential {

Sequence::Move Sequence::choose_move() {
  const Side side = one_in(2) ? 0 : 1;
  const size_t choice = below(before_offload_ ? 2 : 10);
  if (choice == 0 && !left_out_.contains("fork")) {
    note("    meanwhile a child closes ", side);
    return [side](Pair& pair) {
      End copy{pair[side].descriptors};
      in_child(copy, true, [](End&) { return Outcome{}; });
    };
  }
  if (choice == 2 && !left_out_.contains("stdio")) {
    note("    meanwhile fdopen of ", side);
    may_offload_ = false;
    return [side](Pair& pair) { open_with_stdio(pair[side]); };
  }
  if (choice == 3 && !left_out_.contains("cable")) {
    const bool both = one_in(2);
    note("    meanwhile ", both ? "both cables are" : "cable 1 is", " pulled");
    may_offload_ = false;
    plugged_ = {false, plugged_[1] && !both};
    return [this, both](Pair& pair) {
      for (int port = both ? 2 : 1; port > 0 && &pair == &twins_.ibwsd(); --port) {
        set_cable(port, false);
      }
    };
  }
  return [](Pair&) {};
}

void Sequence::offload(Side /*either*/) {
  // Holders that keep alternating are left on the kernel.
  if (!may_offload_ || handovers_ > 2 || !flows_from(0) || !flows_from(1)) {
    return;
  }
  empty(0);
  empty(1);
  note("exchange bytes until the kernel no longer sees them");
  await_offload(twins_.ibwsd());
}

void Sequence::idle_child(Side side) {
  const bool closes = one_in(2);
  note(side, ": a child ", closes ? "closes it" : "exits");
  twins_.on_both(
      [&](Pair& pair) { return in_child(pair[side], closes, [](End&) { return Outcome{}; }); });
}

void Sequence::busy_child(Side side) {
  const bool sends = one_in(2);
  const bool closes = one_in(2);
  const Transfer transfer = sends ? choose_send(side) : choose_receive(side);
  note(side, ": a child ", sends ? "sends " : "receives ", transfer, closes ? ", and closes" : "");
  ++handovers_;
  twins_.on_both([&](Pair& pair) {
    return in_child(pair[side], closes, [&](End& end) {
      return sends ? send_all(end, transfer) : receive_once(end, transfer);
    });
  });
}

void Sequence::new_program(Side side) {
  Errand errand{static_cast<Errand::Start>(below(3)), static_cast<Errand::Task>(below(3)),
                one_in(2), one_in(2)};
  if (errand.task != Errand::Task::kExit) {
    errand.transfer = errand.task == Errand::Task::kSend ? choose_send(side) : choose_receive(side);
    ++handovers_;
  }
  note(side, ": ", errand);
  twins_.on_both(
      [&](Pair& pair) { return in_new_program(pair[side], errand, &pair == &twins_.ibwsd()); });
}

void Sequence::go_on_in_child(Side /*both*/) {
  note("the parent exits, and its child goes on");
  ++handovers_;
  daemonise();
}

void Sequence::use_stdio(Side side) {
  note(side, ": fdopen");
  may_offload_ = false;
  twins_.on_both([&](Pair& pair) { return open_with_stdio(pair[side]), Outcome{}; });
}

void Sequence::pass_on(Side side) {
  note(side, ": SCM_RIGHTS");
  models_[side].passed_on = true;
  may_offload_ = false;
  twins_.on_both([&](Pair& pair) {
    pair[side].descriptors.push_back(pass_over_unix_socket(pair[side]));
    return Outcome{};
  });
}

void Sequence::toggle_cable(Side /*both*/) {
  const int port = one_in(3) ? 2 : 1;
  bool& plugged = plugged_.at(port - 1);
  note("cable ", port, " is ", plugged ? "pulled" : "plugged");
  may_offload_ = false;
  set_cable(port, plugged ^= true);
}

}  // namespace differential

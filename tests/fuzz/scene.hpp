#pragma once

#include "tests/fuzz/input.hpp"
#include "tests/provider/stream/world.hpp"

namespace ibwsd::fuzz {

// A stream under attack, the victim, and its TCP peer. Both run the real code; lies are put into
// the victim's ear between their honest steps. Every step checks the invariants.
class Scene {
 public:
  enum class Liar : uint8_t {
    kPeer,      // It has the link and the TCP connection.
    kStranger,  // It has the link only; the peer is a plain socket.
  };

  Scene(Input& input, Liar liar);

  // A program's call, a move, a fault, an event or some time, at either end.
  void honest_step();
  void forge_control();
  void forge_imm();
  void forge_anchor_bytes();
  // Ends the connection, and checks that the victim's program learns of it.
  void finish();

  bool lied() const { return lied_; }
  Role victim_role() const { return role_; }
  void settle() { world_.settle(); }
  // Gives the result that ended the reading.
  IoResult read_all(test::End& end);

 private:
  void call(test::End& end);
  void move(test::End& end);
  RecordFrame invent_control();
  bool listens() const;
  template <typename Deliver>
  void lie(bool illegal, Deliver deliver);
  void check() const;
  void check_stranger_got_nothing() const;
  void finish_with_stranger();

  Input& input_;
  Liar liar_;
  Role role_;
  test::World world_;
  std::vector<std::unique_ptr<Block>> forged_rings_;
  uint64_t forged_bytes_ = 0;
  bool lied_ = false;

 public:
  test::End& victim;
  test::End& peer;
};

}  // namespace ibwsd::fuzz

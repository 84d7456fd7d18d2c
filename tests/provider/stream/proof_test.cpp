// From the first record to the move onto the link.
#include "provider/stream/token.hpp"
#include "tests/provider/stream/fixture.hpp"

namespace ibwsd::test {
namespace {

constexpr size_t kTokenSize = sizeof(Token);

class Proving : public StreamTest {
 protected:
  // Leaves the server waiting for a token at offset 0 from someone who is not the client.
  void propose_to_server() {
    client.link.stop();
    forge(server, {.type = Type::kPropose, .token = End::token(0x70)});
  }
  void send_raw(std::span<const std::byte> bytes) {
    IoCursor from(bytes);
    client.anchor.send(from, 0);
    run_all(client, Event::kTransmit);
    run_all(server, Event::kAnchorReady);
  }
  std::vector<std::byte> read_raw() {
    std::vector<std::byte> bytes(100);
    IoCursor into(bytes);
    bytes.resize(std::max<IoResult>(server.stream->read(into, false), 0));
    return bytes;
  }

  const Token token_ = token::make(End::secrets_of(Role::kServer).own_challenge, End::token(0x33));
};

TEST_F(Proving, CostsTheAnchorOneTokenEachWay) {
  offload();
  EXPECT_TRUE(client.stream->offloaded() && server.stream->offloaded());
  expect_both_ways_work();
  EXPECT_EQ(client.anchor.sent, kTokenSize);
  EXPECT_EQ(server.anchor.sent, kTokenSize);
}

TEST_F(Proving, NeitherTokenNorHeaderLeavesNagleWaitingForAnAck) {
  offload();
  EXPECT_FALSE(client.anchor.owes_ack || server.anchor.owes_ack);
  expect_both_ways_work();
  client.stream->leave(IBWSD_REASON_SHARED, true);
  client.follow();
  settle();
  ASSERT_GT(client.anchor.sent, kTokenSize);
  ASSERT_TRUE(client.stream->on_kernel() && server.stream->on_kernel());
  EXPECT_FALSE(client.anchor.owes_ack || server.anchor.owes_ack);
}

TEST_F(Proving, NagleHoldsNothingBackThatAnUnreadTokenCouldCost) {
  ASSERT_EQ(server.write(1), 1);
  ASSERT_TRUE(server.anchor.unpushed);
  propose_to_server();
  EXPECT_FALSE(server.anchor.unpushed);
  ASSERT_EQ(server.write(1), 1);
  EXPECT_FALSE(server.anchor.unpushed);
}

TEST_F(Proving, ServerWritesAndOffersNothingUntilTheWholeTokenHasCome) {
  client.start_proof();
  settle({Event::kTransmit});
  for (size_t i = 0; i < kTokenSize; ++i) {
    EXPECT_EQ(server.anchor.sent, 0);
    EXPECT_EQ(server.link.count_sent(Type::kPropose) + server.link.count_sent(Type::kRing), 0);
    EXPECT_EQ(server.read(), -EAGAIN);
    client.run(Event::kTransmit, 1);
    settle({Event::kTransmit});
  }
  EXPECT_EQ(server.anchor.sent, kTokenSize);
}

TEST_F(Proving, ClientGivesNoRingOrDataToAnUnprovenServer) {
  client.start_proof();
  settle({Event::kTransmit});
  client.run(Event::kTransmit);
  settle({Event::kTransmit});
  ASSERT_EQ(server.link.count_sent(Type::kRing), 1);
  EXPECT_EQ(client.write(10), 10);
  EXPECT_EQ(client.link.count_sent(Type::kRing) + client.link.count_sent(Type::kOpen), 0);
  EXPECT_EQ(client.link.bytes_written, 0);
}

TEST_F(Proving, ClientRefusesAProposalBeforeItHasWritten) {
  forge(client, {.type = Type::kPropose});
  EXPECT_EQ(client.violation, "a proposal out of turn");
  settle();
  expect_on_kernel();
}

TEST_F(Proving, ForgedPeerNeverMakesTheServerWrite) {
  propose_to_server();
  EXPECT_EQ(client.write(100), 100);
  run_all(client, Event::kTransmit);
  EXPECT_EQ(server.read(), 100);
  forge(server, {.type = Type::kExpecting});
  EXPECT_EQ(server.violation, "an answer to no proposal");
  EXPECT_EQ(server.anchor.sent, 0);
  EXPECT_EQ(server.link.count_sent(Type::kRing), 0);
}

TEST_F(Proving, DataFromAnUnprovenPeerEndsOnlyTheLink) {
  server.stream->on_data(10, {});
  settle();
  EXPECT_EQ(server.stream->reason(), IBWSD_REASON_PROOF_FAILED);
  expect_on_kernel();
}

TEST_F(Proving, NoRecordFromAnUnprovenPeerHarmsTheConnection) {
  for (uint8_t type = 0; type <= static_cast<uint8_t>(Type::kLeave) + 1; ++type) {
    for (const uint64_t number : {uint64_t{0}, uint64_t{2}, uint64_t{kSmallestRing}, UINT64_MAX}) {
      SCOPED_TRACE(testing::Message() << "type " << int{type} << " with " << number);
      World world;
      world.client.end_link(false);
      forge(world.server, {.type = Type{type}, .offset = number, .value = number});
      world.client.write(100);
      world.client.shut_down();
      world.pass_ticks(300);
      EXPECT_EQ(world.server.read(), 100);
      EXPECT_EQ(world.server.read(), 0);
      EXPECT_EQ(world.server.failure, "");
      EXPECT_EQ(world.server.anchor.sent, 0);
      EXPECT_TRUE(world.server.stream->on_kernel());
    }
  }
}

TEST_F(Proving, BytesThatOnlyStartLikeTheTokenReachTheProgram) {
  propose_to_server();
  std::vector<std::byte> bytes(token_.begin(), token_.end());
  bytes.back() = ~bytes.back();
  send_raw(std::span(bytes).first(kTokenSize - 1));
  EXPECT_TRUE(read_raw().empty());
  send_raw(std::span(bytes).last(1));
  EXPECT_EQ(read_raw(), bytes);
  EXPECT_EQ(server.link.count_sent(Type::kRing), 0);
}

TEST_F(Proving, LookAlikeBeforeTheEndReachesTheProgram) {
  propose_to_server();
  send_raw(std::span(token_).first(2));
  client.anchor.close();
  settle();
  EXPECT_EQ(read_raw().size(), 2);
}

TEST_F(Proving, TokenThatIsOnItsWayAtAKillNeverReachesTheProgram) {
  World world({.anchor_buffer = 2});
  world.client.start_proof();
  world.settle({Event::kTransmit});
  world.client.run(Event::kTransmit);
  world.client.die();
  world.settle();
  EXPECT_EQ(world.server.read(), 0);
  EXPECT_EQ(world.server.received, 0);
}

TEST(Token, NoChallengeDecidesAByteAfterThePrefixOrMakesOneAscii) {
  for (int first = 0; first < 256; ++first) {
    const Token challenge = End::token(static_cast<uint8_t>(first));
    const Token one = token::make(challenge, End::token(0x00));
    const Token other = token::make(challenge, End::token(0x10));
    EXPECT_TRUE(token::begins(one, one.size(), challenge));
    EXPECT_FALSE(token::begins(one, one.size(), End::token(static_cast<uint8_t>(first + 1))));
    for (size_t i = 0; i < one.size(); ++i) {
      EXPECT_GE(one[i], std::byte{0x80});
      EXPECT_EQ(one[i] == other[i], i < token::kPrefix.size());
    }
  }
}

TEST_F(Proving, TokenThatAResetCutsShortIsDroppedThoughAWriteTookTheError) {
  ASSERT_EQ(client.write(3), 3);
  client.link.stop();
  forge(server, {.type = Type::kPropose, .offset = 3, .token = End::token(0x70)});
  send_raw(std::span(token_).first(1));
  client.anchor.reset();
  client.anchor.transmit(1);
  EXPECT_EQ(server.write(1), -ECONNRESET);
  EXPECT_EQ(read_raw().size(), 3);
  EXPECT_TRUE(read_raw().empty());
}

TEST_F(Proving, TokenThatTheRouteSplitsOnceTheLinkIsGoneIsStillStripped) {
  propose_to_server();
  server.end_link(false);
  while (server.tick()) {
  }
  EXPECT_EQ(server.read(), -EAGAIN);
  send_raw(std::span(token_).first(1));
  for (int ticks = 0; ticks < ticks_in(std::chrono::milliseconds(100)); ++ticks) {
    server.tick();
  }
  send_raw(std::span(token_).subspan(1));
  EXPECT_EQ(server.read(), -EAGAIN);
  EXPECT_TRUE(server.stream->on_kernel());
}

TEST(Token, IsNotWrittenBehindUnsentBytesOrIntoAFullWindow) {
  for (const IoResult queued : {20, 30}) {
    World world({.anchor_buffer = 20});
    ASSERT_EQ(world.client.write(20), 20);
    world.settle();
    ASSERT_TRUE(queued == 20 || world.client.write(queued - 20) == queued - 20);
    world.client.start_proof();
    world.settle();
    EXPECT_EQ(world.client.anchor.sent, queued);
    while (world.server.read() > 0) {
      world.settle();
      world.client.tick();
      world.settle();
    }
    EXPECT_EQ(world.server.received, queued);
    EXPECT_TRUE(world.client.stream->offloaded());
  }
}

// The writer fills its buffers whenever it may, and the reader takes a tenth of one each second.
TEST(Token, GetsPastAWriterThatIsFasterThanItsReader) {
  for (const auto order : {Proof::Order::kClientFirst, Proof::Order::kServerFirst}) {
    World world({.anchor_buffer = 1000, .order = order});
    const auto fill = [&] {
      while (!world.client.stream->sender().on_link() && world.client.write(100) > 0) {
        world.settle();
      }
    };
    fill();
    world.client.start_proof();
    for (int second = 0; second < 40 && !world.client.stream->offloaded(); ++second) {
      for (int ticks = 0; ticks < ticks_in(std::chrono::seconds(1)); ++ticks) {
        world.settle();
        world.client.tick();
        world.server.tick();
        fill();
      }
      EXPECT_GT(world.server.read(100), 0);
    }
    EXPECT_TRUE(world.client.stream->offloaded());
  }
}

TEST(Token, GetsPastBytesThatAStrictProgramDoesNotRead) {
  World world({.anchor_buffer = 20, .strict = true, .lenient = Role::kClient});
  for (int writes = 0; writes < 2; ++writes) {
    ASSERT_EQ(world.client.write(20), 20);
    world.settle();
  }
  world.client.start_proof();
  for (int ticks = 0; ticks < 3; ++ticks) {
    world.settle();
    world.client.tick();
    world.server.tick();
  }
  EXPECT_TRUE(world.server.stream->offloaded());
}

TEST_F(Proving, LookAlikeOfATokenReachesTheProgram) {
  propose_to_server();
  server.end_link(false);
  send_raw(std::span(token_).first(1));
  server.wakes = 0;
  while (server.tick()) {
  }
  EXPECT_NE(server.wakes & kReadable, 0);
  EXPECT_EQ(read_raw(), std::vector{token_[0]});
  EXPECT_TRUE(server.stream->on_kernel());
}

TEST_F(Proving, TokenIsStrippedEvenAfterTheLinkHasDied) {
  client.start_proof();
  settle({Event::kTransmit});
  client.end_link(true);
  server.end_link(true);
  EXPECT_FALSE(server.stream->on_kernel());
  expect_on_kernel();
}

TEST_F(Proving, FaultAfterAnExitCostsNoByteThatThePeersKernelHasYetToSend) {
  client.start_proof();
  settle({Event::kTransmit});
  run_all(client, Event::kTransmit);
  ASSERT_EQ(client.write(5), 5);
  client.anchor.blocked = true;
  settle();
  client.announce_exit();
  settle();
  ASSERT_TRUE(server.stream->offloaded() && client.stream->delivered());
  client.die();
  server.end_link(true);
  settle();
  client.anchor.blocked = false;
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.received, 5);
}

TEST_F(Proving, SendsAreHeldUntilTheOffsetIsConfirmed) {
  client.start_proof();
  EXPECT_EQ(client.write(5), -EAGAIN);
  EXPECT_TRUE(client.stream->briefly_held());
  settle({Event::kTransmit});
  EXPECT_NE(client.wakes & kWritable, 0);
  EXPECT_EQ(client.write(5), 5);
}

TEST_F(Proving, HoldRunsOutAndTheOffsetIsProposedAgain) {
  client.start_proof();
  while (client.stream->briefly_held()) {
    client.tick();
  }
  EXPECT_NE(client.wakes & kWritable, 0);
  EXPECT_EQ(client.write(5), 5);
  pass_ticks(2);
  EXPECT_EQ(client.link.count_sent(Type::kPropose), 2);
  EXPECT_TRUE(client.stream->offloaded());
  expect_both_ways_work();
}

TEST_F(Proving, TokenIsFoundBehindBytesThatNobodyReads) {
  client.write(1000);
  server.write(2000);
  offload();
  pass_ticks(4);
  EXPECT_TRUE(client.stream->offloaded() && server.stream->offloaded());
  expect_both_ways_work();
}

TEST_F(Proving, PeekAndAvailableSeePastTheTokenAndTheMove) {
  client.write(10);
  offload();
  pass_ticks(2);
  client.write(20);
  settle();
  EXPECT_EQ(server.stream->available(100), 30);
  EXPECT_EQ(server.read(100, true), 30);
  EXPECT_EQ(server.read(), 30);
}

TEST_F(Proving, LackOfMemoryAtAnyStepFallsBack) {
  for (int step = 0; step < 4; ++step) {
    World world;
    (step % 2 == 0 ? world.client : world.server).link.allocations_left = step / 2;
    world.offload();
    EXPECT_TRUE(world.client.stream->on_kernel() && world.server.stream->on_kernel()) << step;
    EXPECT_EQ((step % 2 == 0 ? world.client : world.server).stream->reason(),
              IBWSD_REASON_NO_RESOURCES);
  }
}

// Ends with the client's kRing and kOpen posted, but not yet on their way.
void exchange_tokens(World& world) {
  world.client.start_proof();
  world.settle({Event::kTransmit});
  world.client.run(Event::kTransmit);
  world.settle({Event::kTransmit});
  world.server.run(Event::kTransmit);
  world.client.run(Event::kAnchorReady);
}

// The client can move, write, close and have its FIN arrive between the server's poll and its read.
TEST_F(Proving, AnchorsEndDoesNotOvertakeRecordsThatWaitToBePolled) {
  exchange_tokens(*this);
  client.write(10);
  client.close();
  settle({Event::kPoll, Event::kAnchorReady, Event::kEnd, Event::kFail});
  ASSERT_TRUE(client.anchor.closed);

  EXPECT_EQ(server.stream->events(1) & kReadable, 0);
  EXPECT_EQ(server.read(), -EAGAIN);
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.received, 10);
}

TEST_F(Proving, ResetThatOvertakesTheAnchorsLastBytesIsNoCleanEnd) {
  client.start_proof();
  settle({Event::kTransmit});
  run_all(client, Event::kTransmit);
  client.anchor.blocked = true;
  ASSERT_EQ(client.write(3), 3);
  settle();
  ASSERT_TRUE(client.stream->sender().on_link());
  client.close();
  ASSERT_EQ(server.write(1), 1);
  EXPECT_EQ(read_all(server), -ECONNRESET);
}

TEST_F(Proving, ReplayThatOvertakesTheOpenStillEndsTheLink) {
  exchange_tokens(*this);
  client.run(Event::kLand);
  server.run(Event::kPoll);
  settle({Event::kPoll});
  client.link.cut();
  client.write(10);
  settle({Event::kPoll});
  EXPECT_EQ(read_all(server), -EAGAIN);
  EXPECT_EQ(server.received, 10);
}

TEST_F(Proving, SharedPeerThatSaysNothingIsLeftUnlessItUsesTheAnchor) {
  server.stream->on_shared();
  settle();
  client.start_proof();
  for (int tick = 0; tick < ticks_in(std::chrono::seconds(10)); ++tick) {
    ASSERT_EQ(server.write(1), 1);
    run_all(server, Event::kTransmit);
    ASSERT_EQ(client.read(), 1);
    client.tick();
  }
  EXPECT_EQ(client.link.count_sent(Type::kLeave), 0);
  while (client.tick()) {
  }
  EXPECT_EQ(client.link.count_sent(Type::kLeave), 1);
}

// The first link's token is written, and then held up until the second link expects one in its
// place.
class LateToken : public StreamTest {
 protected:
  LateToken() : StreamTest({.sets_up_again = true}) {
    client.start_proof();
    settle({Event::kTransmit});
    server.end_link(true);
    while (server.tick()) {
    }
    server.stream->attach(server.links[1], Role::kServer, End::secrets_of(Role::kServer, 1));
  }
  void expect_token_stripped_in_vain() {
    run_all(client, Event::kTransmit);
    EXPECT_EQ(server.read(), -EAGAIN);
    EXPECT_EQ(server.anchor.read, kTokenSize);
    EXPECT_EQ(server.links[1].count_sent(Type::kRing), 0);
  }
};

TEST_F(LateToken, IsStrippedAndProvesNothingOfTheNextLink) {
  forge(server, {.type = Type::kPropose, .offset = 0, .token = End::token(0x70)});
  EXPECT_EQ(server.links[1].count_sent(Type::kExpecting), 1);
  expect_token_stripped_in_vain();
}

TEST_F(LateToken, IsStrippedThoughTheNextLinkSaysThatNoneWillCome) {
  forge(server, {.type = Type::kPropose, .offset = 0, .token = End::token(0x70)});
  forge(server, {.type = Type::kLeave});
  expect_token_stripped_in_vain();
}

TEST_F(LateToken, IsAwaitedBeforeALaterOffsetIsConfirmed) {
  forge(server, {.type = Type::kPropose, .offset = kTokenSize, .token = End::token(0x70)});
  EXPECT_EQ(server.links[1].count_sent(Type::kExpecting), 0);
  expect_token_stripped_in_vain();
  EXPECT_EQ(server.links[1].count_sent(Type::kExpecting), 1);
}

class LateHeader : public StreamTest {
 protected:
  LateHeader() : StreamTest({.sets_up_again = true}) {}
};

TEST_F(LateHeader, IsStrippedAndShowsThatItsReplayIsCutShort) {
  exchange_tokens(*this);
  run_all(client, Event::kLand);
  run_all(server, Event::kPoll);
  server.end_link(true);
  while (server.tick()) {
  }
  ASSERT_FALSE(server.stream->was_attached());

  const Token secret = End::secrets_of(Role::kServer).move_secret;
  const auto header = ReplayHeader{ReplayHeader::kMarkers[0], secret, 2, 0, 5}.encode();
  IoCursor from(header);
  client.anchor.send(from, 0);
  client.anchor.shut_down(SHUT_WR);
  run_all(client, Event::kTransmit);
  EXPECT_EQ(server.read(), -ECONNRESET);
  EXPECT_EQ(server.received, 0);
}

class Strict : public StreamTest {
 protected:
  Strict() : StreamTest({.strict = true}) {}

  void TearDown() override {
    StreamTest::TearDown();
    EXPECT_EQ(client.anchor.sent, kTokenSize + headers_ * ReplayHeader::kSize);
  }

  size_t headers_ = 0;
};

TEST_F(Strict, SendsWaitForTheLinkHoweverLongItTakes) {
  client.start_proof();
  for (int tick = 0; tick < ticks_in(std::chrono::minutes(1)); ++tick) {
    client.tick();
  }
  EXPECT_EQ(client.write(5), -EAGAIN);
  EXPECT_EQ(client.stream->events(1) & kWritable, 0);
  settle();
  expect_both_ways_work();
}

TEST_F(Strict, FaultFailsTheConnectionInsteadOfReplaying) {
  offload();
  client.link.cut();
  client.write(5);
  settle();
  EXPECT_EQ(client.write(5), -ETIMEDOUT);
  EXPECT_EQ(read_all(server), -ECONNRESET);
}

TEST_F(Strict, AgreedMoveKeepsEveryByteWithoutAReplay) {
  offload();
  client.write(5);
  server.leave(true);
  settle();
  EXPECT_EQ(read_all(server), -EAGAIN);
  EXPECT_EQ(server.received, 5);
  EXPECT_EQ(client.write(5), -EAGAIN);
  headers_ = 1;
}

// The peer may have ended the link by the time that they land, and the anchor would carry them.
TEST_F(Strict, SendsBehindALeaveWaitForTheNextLink) {
  offload();
  server.leave(true);
  run_all(server, Event::kLand);
  run_all(client, Event::kPoll);
  for (End* end : {&client, &server}) {
    EXPECT_EQ(end->write(5), -EAGAIN);
    EXPECT_EQ(end->stream->events(1) & kWritable, 0);
  }
  settle();
  EXPECT_EQ(server.anchor.sent, kTokenSize + ReplayHeader::kSize);
  headers_ = 1;
}

TEST(StrictHolders, EndOfStreamStandsUntilTheNextLink) {
  World world({.strict = true, .shared = true});
  world.offload();
  world.client.shut_down();
  world.settle();
  ASSERT_EQ(world.server.read(), 0);
  world.client.leave(true);
  world.settle();
  ASSERT_FALSE(world.server.stream->anchor_has_ended());
  EXPECT_EQ(world.server.read(), 0);
}

TEST(SupersededOwner, StopsStagingWhatItCanNoLongerRead) {
  World world({.strict = true, .shared = true});
  world.offload();
  world.client.write(5);
  world.settle();
  world.server.anchor.fenced = true;
  world.server.end_link(false);
  EXPECT_EQ(world.server.stream->receiver().consumed(), 0);
  EXPECT_EQ(world.server.stream->receiver().staged().size(), 0);
}

// Whether the end that waits has left the link, when its peer stops after so many of its polls.
bool leaves_stalled_proof(Role waits, int polls, bool shared) {
  World world({.strict = true, .shared = shared});
  End& waiting = waits == Role::kClient ? world.client : world.server;
  End& stopped = waits == Role::kClient ? world.server : world.client;
  world.client.start_proof();
  const auto run_waiting_end = [&] {
    for (world.settle({Event::kPoll, Event::kAnchorReady}); waiting.can(Event::kPoll);) {
      waiting.run(Event::kPoll);
    }
  };
  for (run_waiting_end(); polls-- > 0; run_waiting_end()) {
    stopped.run(Event::kPoll);
  }
  for (int tick = 0; tick < ticks_in(std::chrono::minutes(1)); ++tick) {
    waiting.tick();
  }
  return waiting.stream->reason() != IBWSD_REASON_NONE;
}

TEST(StalledProof, IsLeftOnlyIfAnotherHolderOfThePeersSocketMayWait) {
  for (const Role waits : {Role::kClient, Role::kServer}) {
    for (const int polls : {0, 1}) {
      EXPECT_TRUE(leaves_stalled_proof(waits, polls, true));
      EXPECT_FALSE(leaves_stalled_proof(waits, polls, false));
    }
  }
}

}  // namespace
}  // namespace ibwsd::test

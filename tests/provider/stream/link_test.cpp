// A stream that is on the link: its data, its endings, its way back, and a peer that breaks rules.
#include <sys/socket.h>

#include "tests/provider/stream/fixture.hpp"

namespace ibwsd::test {
namespace {

class Offloaded : public StreamTest {
 protected:
  Offloaded() { offload(); }

  // Writes until the peer, which does not read, gives no more room.
  void fill(End& end) {
    for (uint64_t before = UINT64_MAX; std::exchange(before, end.written) != end.written;) {
      while (end.write(SIZE_MAX) > 0) {
      }
      pass_ticks(2);
    }
  }
  void transfer(End& from, End& to, size_t size) {
    EXPECT_EQ(from.write(size), size);
    settle();
    EXPECT_EQ(to.read(), size);
    settle();
  }
};

using Data = Offloaded;
using Endings = Offloaded;
using Moves = Offloaded;
using BadPeer = Offloaded;

TEST_F(Data, WrapsRoundTheRing) {
  for (int i = 0; i < 20; ++i) {
    transfer(client, server, 1001);
  }
  EXPECT_EQ(client.stream->sender().capacity(), kSmallestRing);
}

TEST_F(Data, GatheredWritesWaitForTheFlush) {
  client.write(5, true);
  client.write(5, true);
  EXPECT_EQ(client.link.bytes_written, 0);
  client.stream->flush();
  settle();
  EXPECT_EQ(server.read(), 10);
}

using SharedRing = StreamTest;

// The sender stores ahead of what it has written, and so comes round to the oldest unread bytes.
TEST_F(SharedRing, SmallSendsFillItWithoutHarmToUnreadBytes) {
  client.link.claims_to_share = true;
  offload();
  ASSERT_TRUE(client.stream->sender().shares_ring());
  for (size_t size = 1; size < 300; size += 7) {
    ASSERT_EQ(client.write(size), size);
    while (client.stream->sender().room() >= size) {
      client.append(size);
    }
    client.stream->flush();
    EXPECT_EQ(read_all(server), -EAGAIN);
    ASSERT_EQ(server.received, client.written);
    ASSERT_EQ(server.failure, "");
  }
}

TEST_F(Data, FullQueueDelaysWritesAndTheEndBehindThem) {
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(client.write(1), 1);
  }
  client.shut_down();
  EXPECT_TRUE(client.stream->waits_for_link());
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.received, 20);
}

TEST_F(Data, RingGrowsToItsLimitForAReaderThatHasStopped) {
  transfer(client, server, 1001);
  fill(client);
  EXPECT_EQ(client.stream->sender().capacity(), kLargestRing);
  EXPECT_GT(client.written, kLargestRing - kSmallestRing);
  EXPECT_FALSE(client.stream->needs_tick());
  EXPECT_EQ(read_all(server), -EAGAIN);
  EXPECT_EQ(server.received, client.written);
}

TEST_F(Data, BlockedWriterFallsBackIfItsPeerCannotGrow) {
  server.link.allocations_left = 0;
  fill(client);
  EXPECT_TRUE(client.stream->offloaded());
  pass_ticks(60);
  EXPECT_EQ(server.stream->reason(), IBWSD_REASON_NO_RESOURCES);
  expect_plain();
}

TEST_F(Data, BlockedWriterFallsBackIfItCannotGrow) {
  client.link.allocations_left = 0;
  fill(client);
  pass_ticks(60);
  EXPECT_EQ(client.stream->reason(), IBWSD_REASON_NO_RESOURCES);
  expect_plain();
}

TEST_F(Data, CreditWakesABlockedWriter) {
  client.link.allocations_left = 0;
  fill(client);
  EXPECT_EQ(client.stream->events(1) & kWritable, 0);
  client.wakes = 0;
  server.read(kSmallestRing / 4);
  settle();
  EXPECT_NE(client.wakes & kWritable, 0);
  EXPECT_EQ(client.write(SIZE_MAX), kSmallestRing / 4);
}

TEST_F(Data, SmallCreditRidesOnTheAnswer) {
  transfer(client, server, 10);
  EXPECT_EQ(client.stream->sender().consumed(), 0);
  transfer(server, client, 1);
  EXPECT_EQ(client.stream->sender().consumed(), 10);
}

TEST_F(Data, CreditsWrapAtThirtyBits) {
  client.link.copies = false;
  const uint64_t total = Stamp::kCreditMask + 4 * kLargestRing;
  while (client.stream->sender().consumed() < total) {
    IoCursor from = IoCursor::discarding(kLargestRing);
    IoCursor into = IoCursor::discarding(kLargestRing);
    ASSERT_GT(client.stream->write(from, 0, false), 0);
    settle();
    ASSERT_GT(server.stream->read(into, false), 0);
    settle();
  }
  EXPECT_EQ(client.stream->sender().consumed(), server.stream->receiver().consumed());
}

TEST_F(Data, IdleStreamNeedsNoTickAfterItsFlush) {
  client.write(5);
  EXPECT_TRUE(client.stream->needs_tick());
  pass_ticks(2);
  EXPECT_FALSE(client.stream->needs_tick() || server.stream->needs_tick());
}

class Resting : public Offloaded {
 protected:
  Resting() {
    fill(client);
    read_all(server);
  }
  void pass_periods(int count) {
    for (; count > 0; --count) {
      for (End* end : {&client, &server}) {
        end->stream->rest();
        end->follow();
      }
      settle();
    }
  }
};

TEST_F(Resting, IdleRingShrinksAndGrowsAgain) {
  transfer(client, server, 10);
  pass_periods(1);
  EXPECT_EQ(client.stream->sender().capacity(), kLargestRing);
  pass_periods(2);
  EXPECT_EQ(client.stream->sender().capacity(), kSmallestRing);
  EXPECT_EQ(server.stream->receiver().capacity(), kSmallestRing);
  EXPECT_FALSE(client.stream->needs_rest() || server.stream->needs_rest());
  fill(client);
  EXPECT_EQ(client.stream->sender().capacity(), kLargestRing);
  EXPECT_EQ(read_all(server), -EAGAIN);
  EXPECT_EQ(server.received, client.written);
}

TEST_F(Resting, RingWithUnreadBytesStays) {
  client.write(10);
  pass_periods(4);
  EXPECT_EQ(client.stream->sender().capacity(), kLargestRing);
  EXPECT_FALSE(client.stream->needs_rest() || server.stream->needs_rest());
}

TEST_F(Resting, WriteThatCrossesTheRequestKeepsItsBytes) {
  for (const size_t size : {kSmallestRing / 4, 3 * kSmallestRing}) {
    fill(client);
    read_all(server);
    while (!client.stream->sender().resizing()) {
      server.stream->rest();
      settle();
      client.stream->rest();
    }
    transfer(client, server, size);
    EXPECT_EQ(server.stream->receiver().capacity(),
              size < kSmallestRing ? kSmallestRing : kLargestRing);
    expect_both_ways_work();
  }
}

TEST_F(Resting, PeerWithNoMemoryRefusesAndTheRingGoesOn) {
  server.link.allocations_left = 0;
  pass_periods(4);
  EXPECT_FALSE(client.stream->sender().resizing());
  transfer(client, server, 3 * kSmallestRing);
}

TEST_F(Data, ReadinessHonoursTheLowWaterMark) {
  client.write(5);
  settle();
  EXPECT_EQ(server.stream->events(6), kWritable);
  EXPECT_EQ(server.stream->events(5), kReadable | kWritable);
}

TEST_F(Endings, HalfCloseLeavesTheOtherWayOpenAndTheAnchorAlone) {
  client.write(5);
  client.shut_down();
  EXPECT_EQ(client.write(1), -EPIPE);
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.stream->events(1), kReadable | kWritable | POLLRDHUP);
  EXPECT_EQ(server.anchor.events() & POLLRDHUP, 0);
  transfer(server, client, 7);
  server.shut_down();
  EXPECT_NE(server.stream->events(1) & POLLHUP, 0);
}

TEST_F(Endings, CloseWaitsForTheAdapterButNotForTheReader) {
  client.write(100);
  client.close();
  settle({Event::kAcknowledge});
  EXPECT_FALSE(client.anchor.closed);
  settle();
  EXPECT_TRUE(client.anchor.closed);
  EXPECT_EQ(server.read(), 100);
  EXPECT_EQ(server.read(), 0);
  EXPECT_TRUE(server.stream->ended_as_anchor_did());
}

TEST_F(Endings, NoEndingFollowsBytesThatThePeersCloseDropped) {
  client.close();
  while (server.stream->sender().unposted() == 0) {
    ASSERT_EQ(server.write(100), 100);
  }
  server.shut_down();
  run_all(client, Event::kLand);
  run_all(server, Event::kPoll);
  settle({Event::kEnd});
  server.stream->tick();
  settle();
  EXPECT_EQ(server.link.count_sent(Type::kFinish), 0);
  EXPECT_EQ(client.violation, "");
}

TEST_F(Endings, CloseThatIsNeverAcknowledgedSendsTheTailByTheAnchor) {
  client.link.cut();
  client.write(100);
  client.close();
  while (!client.link.can_end() && client.tick()) {
  }
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.received, 100);
}

TEST_F(Endings, SecondWriteToAClosedPeerFails) {
  client.close();
  settle();
  EXPECT_EQ(server.write(5), 5);
  EXPECT_EQ(server.write(5), -EPIPE);
  EXPECT_EQ(server.read(), 0);
}

TEST_F(Endings, CloseWithUnreadDataResets) {
  server.write(5);
  settle();
  client.write(7);
  client.close();
  settle();
  EXPECT_EQ(server.read(), 7);
  EXPECT_EQ(server.read(), -ECONNRESET);
  EXPECT_EQ(server.read(), 0);
}

TEST_F(Endings, AbortiveCloseResets) {
  client.close(true);
  EXPECT_EQ(read_all(server), -ECONNRESET);
  EXPECT_EQ(server.write(1), -EPIPE);
}

TEST_F(Endings, DataForASocketThatIsShutBothWaysResets) {
  client.stream->shut_down(SHUT_RDWR);
  server.write(5);
  settle();
  EXPECT_EQ(server.write(5), -EPIPE);
  EXPECT_EQ(server.read(), 0);
}

TEST_F(Endings, WriterKilledWhenQuietGivesTheEnd) {
  client.write(5);
  pass_ticks(2);
  client.die();
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.received, 5);
}

TEST_F(Endings, WriterKilledBeforeItsFlushGivesAReset) {
  client.write(5);
  settle();
  client.die();
  EXPECT_EQ(read_all(server), -ECONNRESET);
  EXPECT_EQ(server.received, 5);
}

TEST_F(Endings, WriterKilledDuringAFaultGivesAReset) {
  transfer(client, server, 5);
  pass_ticks(2);
  server.end_link(true);
  client.write(5);
  client.die();
  EXPECT_EQ(read_all(server), -ECONNRESET);
}

TEST_F(Endings, FarewellGivesTheEndWithoutTheAnchor) {
  client.write(5);
  client.say_farewell();
  EXPECT_FALSE(client.stream->delivered());
  settle();
  EXPECT_TRUE(client.stream->delivered());
  EXPECT_EQ(read_all(server), -EAGAIN);
  client.die();
  settle({Event::kTransmit});
  EXPECT_EQ(server.read(), 0);
}

TEST_F(Endings, FarewellThatIsTakenBackCountsForNothing) {
  client.say_farewell();
  settle();
  client.take_back_farewell();
  settle();
  client.end_link(false);
  expect_plain();
}

TEST_F(Endings, FarewellStandsWhenTheExitLooksLikeAFault) {
  client.write(5);
  client.say_farewell();
  settle();
  client.die();
  server.end_link(true);
  EXPECT_EQ(read_all(server), 0);
}

TEST_F(Endings, ReplayTakesAFarewellBack) {
  client.say_farewell();
  settle();
  client.link.cut();
  client.take_back_farewell();
  client.write(5);
  settle();
  expect_plain();
}

TEST_F(Endings, AnchorsResetIsNotTakenForAQuietDeath) {
  client.link.cut();
  client.write(5);
  client.close(true);
  EXPECT_EQ(read_all(server), -ECONNRESET);
}

TEST_F(Endings, ResetThatOurOwnHeaderDrewFromADyingPeerIsTheEnd) {
  transfer(server, client, 2000);
  client.link.stop();
  server.end_link(false);
  server.run(Event::kTransmit);
  client.die();
  EXPECT_EQ(read_all(server), 0);
}

TEST_F(Endings, CloseAfterThePeersEndStillWaitsForItsHeader) {
  transfer(server, client, 2000);
  server.shut_down();
  settle();
  client.link.cut();
  client.write(100);
  client.close();
  client.end_link(true);
  server.end_link(true);
  server.run(Event::kTransmit);
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.received, 100);
}

TEST_F(Endings, ExitWaitsForThePeersHeader) {
  transfer(server, client, 2000);
  client.end_link(true);
  client.say_farewell();
  EXPECT_FALSE(client.stream->delivered());
  settle();
  EXPECT_TRUE(client.stream->delivered());
}

TEST_F(Moves, AgreedMoveReplaysNothingThatHasArrived) {
  client.write(1000);
  client.leave();
  settle();
  EXPECT_EQ(client.anchor.sent, sizeof(Token) + ReplayHeader::kSize);
  expect_plain();
}

TEST_F(Moves, RefillPutsUnreadBytesBackOnTheAnchor) {
  client.write(100);
  settle();
  server.read(30);
  server.leave(true);
  settle();
  EXPECT_TRUE(server.stream->plain());
  EXPECT_EQ(server.anchor.unread(), 70);
  expect_plain();
}

TEST_F(Moves, UnansweredMoveTimesOut) {
  client.write(5);
  client.leave();
  while (client.tick()) {
  }
  EXPECT_TRUE(client.link.can_end());
  client.end_link(false);
  expect_plain();
}

TEST_F(Moves, ReplayTellsAnEndThatNeverSawTheFault) {
  transfer(client, server, 2000);
  client.link.cut();
  client.write(100);
  settle();
  EXPECT_FALSE(server.stream->has_link());
  expect_plain();
}

TEST_F(Moves, PeekAndAvailableSeeRingAndReplayAsOne) {
  transfer(client, server, 2000);
  client.write(10);
  settle();
  client.link.cut();
  client.write(20);
  settle();
  EXPECT_EQ(server.read(100, true), 30);
  EXPECT_EQ(server.stream->available(100), 30);
  EXPECT_EQ(server.read(), 30);
}

TEST_F(Moves, HalfCloseSurvivesAFault) {
  client.link.cut();
  client.write(5);
  client.shut_down();
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.received, 5);
  transfer(server, client, 5);
}

TEST_F(Moves, WriterKilledInTheMiddleOfItsReplayGivesAReset) {
  transfer(client, server, 2000);
  fill(client);
  server.leave(true);
  settle();
  client.die();
  EXPECT_EQ(read_all(server), -ECONNRESET);
  EXPECT_LT(server.received, client.written);
}

TEST_F(Moves, SpillKeepsUnreadBytesAndHalfAHeader) {
  transfer(client, server, 2000);
  client.write(10);
  settle();
  client.end_link(true);
  server.end_link(true);
  client.run(Event::kTransmit, ReplayHeader::kSize / 2);
  server.run(Event::kAnchorReady);
  server.spill();
  client.spill();
  EXPECT_EQ(server.read(), 10);
  expect_plain();
}

TEST_F(Moves, SpillKeepsAPendingError) {
  client.close(true);
  settle();
  server.spill();
  EXPECT_EQ(server.read(), -ECONNRESET);
}

TEST_F(BadPeer, IllegalRecordResetsAfterTheBytesBeforeIt) {
  const std::vector<Control> records{
      {},
      {.type = Type{99}},
      {.type = Type::kRing, .value = 0},
      {.type = Type::kRing, .value = kSmallestRing + 1},
      {.type = Type::kRing, .value = 2 * kLargestRing},
      {.type = Type::kRing, .value = kSmallestRing},
      {.type = Type::kWantRoom, .value = 3 * kSmallestRing},
      {.type = Type::kWantRoom, .value = uint64_t{1} << 63},
      {.type = Type::kSwitch},
      {.type = Type::kFinish, .offset = 4},
      {.type = Type::kFinish, .offset = 6},
      {.type = Type::kClose, .offset = 6},
      {.type = Type::kClose, .key = 1, .offset = 6},
      {.type = Type::kFarewell, .offset = 4},
      {.type = Type::kLeave, .value = 1},
  };
  for (const Control& record : records) {
    SCOPED_TRACE(&record - records.data());
    World world;
    world.offload();
    world.client.write(5);
    world.settle();
    forge(world.server, record);
    world.settle();
    EXPECT_NE(world.server.violation, "");
    EXPECT_EQ(world.server.read(), 5);
    EXPECT_EQ(world.server.read(), -ECONNRESET);
    EXPECT_EQ(world.client.read(), -ECONNRESET);
  }
}

TEST_F(BadPeer, SecondOpenFallsBack) {
  forge(server, {.type = Type::kOpen, .offset = 1000});
  settle();
  expect_plain();
}

TEST_F(BadPeer, CreditForUnsentBytesResets) {
  server.write(5);
  server.stream->on_data(0, Stamp::of(6));
  EXPECT_EQ(server.read(), -ECONNRESET);
}

TEST_F(BadPeer, CreditThatGoesBackResets) {
  transfer(server, client, 2000);
  server.stream->on_data(0, Stamp::of(1999));
  EXPECT_EQ(server.read(), -ECONNRESET);
}

TEST_F(BadPeer, DataThatOverrunsTheRingResets) {
  client.write(5);
  settle();
  server.stream->on_data(kSmallestRing - 4, {});
  EXPECT_EQ(server.read(), 5);
  EXPECT_EQ(server.read(), -ECONNRESET);
}

TEST_F(BadPeer, DataAfterTheEndResets) {
  client.shut_down();
  settle();
  server.stream->on_data(1, {});
  EXPECT_EQ(server.read(), -ECONNRESET);
}

TEST_F(BadPeer, MoveOutOfTurnOrToAWrongOffsetResets) {
  const std::vector<Control> records{{.type = Type::kMove, .value = 11},
                                     {.type = Type::kMove, .offset = 6, .value = 5},
                                     {.type = Type::kRing, .value = kSmallestRing},
                                     {.type = Type::kFinish}};
  for (const Control& record : records) {
    World world({.rails = 1});
    world.offload();
    world.client.write(10);
    world.settle();
    world.client.move_on();
    forge(world.client, record);
    EXPECT_EQ(world.client.read(), -ECONNRESET);
    EXPECT_NE(world.client.violation, "");
  }
  forge(server, {.type = Type::kMove});
  EXPECT_EQ(server.read(), -ECONNRESET);
}

TEST_F(BadPeer, WrongReplayHeaderResets) {
  const std::vector<void (*)(ReplayHeader&)> flaws{
      [](ReplayHeader& header) { header.secret[15] ^= std::byte{1}; },
      [](ReplayHeader& header) { header.epoch = 1; },
      [](ReplayHeader& header) { ++header.offset; },
      [](ReplayHeader& header) { --header.end; },
  };
  for (const auto& flaw : flaws) {
    SCOPED_TRACE(&flaw - flaws.data());
    World world;
    world.offload();
    world.client.write(2000);
    world.settle();
    world.server.read();
    world.settle();
    world.client.end_link(true);
    world.client.run(Event::kTransmit);

    // Swaps the header that has arrived for a flawed copy.
    std::array<std::byte, ReplayHeader::kSize> bytes{};
    IoCursor into(bytes);
    ASSERT_EQ(world.server.anchor.receive(into, bytes.size(), false), bytes.size());
    ReplayHeader header = ReplayHeader::decode(bytes);
    flaw(header);
    bytes = header.encode();
    IoCursor from(bytes);
    world.client.anchor.send(from, 0);
    world.settle();
    EXPECT_EQ(world.server.read(), -ECONNRESET);
    EXPECT_EQ(world.server.violation, "a replay with a wrong header");
  }
}

}  // namespace
}  // namespace ibwsd::test

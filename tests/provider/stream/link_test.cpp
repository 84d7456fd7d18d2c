// A stream's data on the link, and the size of its rings.
#include "tests/provider/stream/fixture.hpp"

namespace ibwsd::test {
namespace {

using Data = Offloaded;

constexpr size_t kUsualLimit = 4 << 20;

TEST_F(Data, WrapsRoundTheRing) {
  for (int i = 0; i < 20; ++i) {
    transfer(client, server, 1001);
  }
  EXPECT_EQ(client.stream->sender().capacity(), kSmallestRing);
}

TEST(Carriers, APeerKnowsOfAStreamThatMayUseOnlyLinks) {
  for (const bool strict : {false, true}) {
    World world({.strict = strict});
    world.offload();
    EXPECT_EQ(world.client.stream->peer_may_use_anchor(), !strict);
    EXPECT_EQ(world.server.stream->peer_may_use_anchor(), !strict);
  }
}

class Superseded : public StreamTest {
 protected:
  Superseded() : StreamTest({.shared = true}) {
    offload();
    EXPECT_EQ(client.write(10), 10);
    EXPECT_EQ(server.write(1000), 1000);
    settle();
    client.anchor.fenced = true;
  }
};

TEST_F(Superseded, AWriteCountsNothingAndReachesNobody) {
  std::array<std::byte, 5> bytes{};
  IoCursor from(bytes);
  EXPECT_LT(client.stream->write(from, 0, false), 0);
  EXPECT_EQ(from.remaining(), bytes.size());
  client.stream->flush();
  EXPECT_EQ(client.link.bytes_written, 10);
}

TEST_F(Superseded, AReadCountsNothingAndGivesNoCredit) {
  std::array<std::byte, 1000> bytes{};
  IoCursor into(bytes);
  EXPECT_EQ(client.stream->read(into, false), -EAGAIN);
  EXPECT_EQ(into.remaining(), bytes.size());
  client.stream->flush();
  settle();
  EXPECT_EQ(server.stream->sender().consumed(), 0);
}

TEST_F(Superseded, ARecordIsNotAnswered) {
  server.stream->leave(IBWSD_REASON_SHARED, false);
  settle({Event::kEnd});
  EXPECT_TRUE(server.stream->has_link());
  EXPECT_EQ(server.stream->sender().consumed(), 0);
  EXPECT_FALSE(server.link.close_asked());
}

TEST_F(Superseded, TheNextOwnerGoesOnBehindThePeekedBytesThatWereCommitted) {
  client.anchor.fenced = false;
  for (const bool from_ring : {true, false}) {
    ASSERT_GE(client.read(100, true), 100);
    ASSERT_EQ(client.stream->receiver().on_ring(), from_ring);
    ASSERT_TRUE(client.stream->commit_peeked(100));
    ASSERT_TRUE(client.stream->commit_peeked(60));
    client.received += 60;
    client.take_over(from_ring ? End::Fate::kStopped : End::Fate::kKilled);
    pass_ticks(100);
  }
  EXPECT_EQ(client.read(), 880);
  EXPECT_EQ(client.failure, "");
}

TEST(KilledOwner, ItsPeerKeepsWhatItHasFetchedOfARendezvous) {
  World world({.uses_rndv = true, .shared = true});
  world.offload();
  ASSERT_EQ(world.client.write(1), 1);
  world.settle();
  ASSERT_EQ(world.server.read(50), 1);
  world.settle();
  ASSERT_EQ(world.client.write(50), -EAGAIN);
  world.settle();
  ASSERT_EQ(world.server.read(50), -EAGAIN);
  world.server.run(Event::kLand);
  world.server.run(Event::kAcknowledge);
  ASSERT_EQ(world.server.read(50), 50);
  world.client.take_over(End::Fate::kKilled);
  const std::array last{std::byte{7}};
  IoCursor from(last);
  world.pass_ticks(100);
  ASSERT_EQ(world.client.stream->write(from, 0, false), 1);
  world.settle();
  std::array<std::byte, 2> got{};
  IoCursor into(got);
  EXPECT_EQ(world.server.stream->read(into, false), 1);
  EXPECT_EQ(got[0], last[0]);
}

TEST_F(Data, GatheredWritesWaitForTheFlush) {
  client.write(5, true);
  client.write(5, true);
  EXPECT_EQ(client.link.bytes_written, 0);
  client.stream->flush();
  settle();
  EXPECT_EQ(server.read(), 10);
}

TEST_F(Data, CorkedBytesGoWhenPushedOrAfter200Milliseconds) {
  client.stream->set_cork(true);
  client.write(5);
  pass_ticks(49);
  client.write(5);
  settle();
  EXPECT_EQ(server.read(), -EAGAIN);
  pass_ticks(1);
  EXPECT_EQ(server.read(), 10);
  client.write(5);
  client.stream->push();
  settle();
  EXPECT_EQ(server.read(), 5);
}

TEST_F(Data, ACorkHoldsNeitherAFullSegmentNorAFullRingNorAnEnd) {
  client.stream->set_cork(true);
  while (client.write(1000) > 0 && client.link.bytes_written == 0) {
  }
  EXPECT_LE(client.written, 17000);
  settle();
  EXPECT_GT(server.read(), 0);
  client.write(5);
  client.stream->shut_down(SHUT_WR);
  EXPECT_EQ(read_all(server), 0);
  EXPECT_EQ(server.received, client.written);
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
  EXPECT_EQ(client.stream->sender().capacity(), kUsualLimit);
  EXPECT_GT(client.written, kUsualLimit - kSmallestRing);
  EXPECT_FALSE(client.stream->needs_tick());
  EXPECT_EQ(read_all(server), -EAGAIN);
  EXPECT_EQ(server.received, client.written);
}

TEST_F(Data, WriterNeedsNoHelpFromAPeerThatIsStopped) {
  for (int i = 0; i < 10; ++i) {
    EXPECT_EQ(client.write(End::kLargestCall), End::kLargestCall);
  }
  EXPECT_EQ(client.stream->sender().window(), kSmallestRing);
  EXPECT_EQ(read_all(server), -EAGAIN);
  EXPECT_EQ(server.received, client.written);
}

TEST_F(Data, BuffersBoundWhatIsUnread) {
  for (const uint64_t size : {16 << 10, 6 << 20, 40'000}) {
    client.stream->set_buffers({.send = size});
    server.stream->set_buffers({.receive = size});
    settle();
    fill(client);
    const uint64_t unread = client.written - server.received;
    EXPECT_LE(unread, 2 * size);
    EXPECT_GT(unread, size);
    EXPECT_EQ(read_all(server), -EAGAIN);
    EXPECT_NE(client.stream->events(1) & kWritable, 0);
  }
}

TEST_F(Data, ReaderThatIsKilledWithBytesUnreadResets) {
  client.write(5);
  pass_ticks(2);
  EXPECT_TRUE(server.anchor.resets_on_close);
  EXPECT_EQ(server.read(), 5);
  EXPECT_FALSE(server.anchor.resets_on_close);
  client.write(5);
  pass_ticks(2);
  server.kill();
  EXPECT_EQ(read_all(client), -ECONNRESET);
}

TEST_F(Data, BlockedWriterFallsBackIfItsPeerCannotGrow) {
  server.link.allocations_left = 0;
  fill(client);
  EXPECT_TRUE(client.stream->offloaded());
  pass_ticks(60);
  EXPECT_EQ(server.stream->reason(), IBWSD_REASON_NO_RESOURCES);
  EXPECT_EQ(read_all(server), -EAGAIN);
  expect_on_kernel();
}

TEST_F(Data, BlockedWriterFallsBackIfItCannotGrow) {
  client.link.allocations_left = 0;
  fill(client);
  pass_ticks(60);
  EXPECT_EQ(client.stream->reason(), IBWSD_REASON_NO_RESOURCES);
  expect_on_kernel();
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
  const uint64_t total = ImmData::kCreditMask + 4 * kUsualLimit;
  while (client.stream->sender().consumed() < total) {
    IoCursor from = IoCursor::discarding(kUsualLimit);
    IoCursor into = IoCursor::discarding(kUsualLimit);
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
  EXPECT_EQ(client.stream->sender().capacity(), kUsualLimit);
  pass_periods(2);
  EXPECT_EQ(client.stream->sender().capacity(), kSmallestRing);
  EXPECT_EQ(server.stream->receiver().capacity(), kSmallestRing);
  EXPECT_FALSE(client.stream->needs_rest() || server.stream->needs_rest());
  fill(client);
  EXPECT_EQ(client.stream->sender().capacity(), kUsualLimit);
  EXPECT_EQ(read_all(server), -EAGAIN);
  EXPECT_EQ(server.received, client.written);
}

TEST_F(Resting, RingWithUnreadBytesStays) {
  client.write(10);
  pass_periods(4);
  EXPECT_EQ(client.stream->sender().capacity(), kUsualLimit);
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
              size < kSmallestRing ? kSmallestRing : kUsualLimit);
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

}  // namespace
}  // namespace ibwsd::test

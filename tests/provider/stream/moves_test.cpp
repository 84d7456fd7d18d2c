// A stream's way from the link back to the anchor.
#include "tests/provider/stream/fixture.hpp"

namespace ibwsd::test {
namespace {

using Moves = Offloaded;

TEST_F(Moves, AgreedMoveReplaysNothingThatHasArrived) {
  client.write(1000);
  client.leave();
  settle();
  EXPECT_EQ(client.anchor.sent, sizeof(Token) + ReplayHeader::kSize);
  expect_on_kernel();
}

TEST_F(Moves, RefillPutsUnreadBytesBackOnTheAnchor) {
  client.write(100);
  settle();
  server.read(30);
  server.leave(true);
  settle();
  EXPECT_TRUE(server.stream->on_kernel());
  EXPECT_EQ(server.anchor.unread(), 70);
  expect_on_kernel();
}

TEST_F(Moves, UnansweredMoveTimesOut) {
  client.write(5);
  client.leave();
  while (client.tick()) {
  }
  EXPECT_TRUE(client.link.can_end());
  client.end_link(false);
  expect_on_kernel();
}

TEST_F(Moves, ReplayTellsAnEndThatNeverSawTheFault) {
  transfer(client, server, 2000);
  client.link.cut();
  client.write(100);
  settle();
  EXPECT_FALSE(server.stream->has_link());
  expect_on_kernel();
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
  expect_on_kernel();
}

TEST_F(Moves, SpillKeepsAPendingError) {
  client.close(true);
  settle();
  server.spill();
  EXPECT_EQ(server.read(), -ECONNRESET);
}

}  // namespace
}  // namespace ibwsd::test

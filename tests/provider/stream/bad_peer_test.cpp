// A peer on the link that breaks the protocol's rules.
#include "tests/provider/stream/fixture.hpp"

namespace ibwsd::test {
namespace {

using BadPeer = Offloaded;

TEST_F(BadPeer, IllegalRecordResetsAfterTheBytesBeforeIt) {
  const std::vector<RecordFrame> records{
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
      {.type = Type::kExiting, .offset = 4},
      {.type = Type::kLeave, .value = 1},
  };
  for (const RecordFrame& record : records) {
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
  expect_on_kernel();
}

TEST_F(BadPeer, CreditForUnsentBytesResets) {
  server.write(5);
  server.stream->on_data(0, ImmData::of(6));
  EXPECT_EQ(server.read(), -ECONNRESET);
  EXPECT_EQ(server.violation, "credit for bytes that were never sent");
}

TEST_F(BadPeer, CreditThatGoesBackResets) {
  transfer(server, client, kSmallestRing / 2);
  server.stream->on_data(0, ImmData::of(kSmallestRing / 2 - 1));
  EXPECT_EQ(server.read(), -ECONNRESET);
  EXPECT_EQ(server.violation, "less credit than it had given before");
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
  const std::vector<RecordFrame> records{{.type = Type::kMove, .value = 11},
                                         {.type = Type::kMove, .offset = 6, .value = 5},
                                         {.type = Type::kRing, .value = kSmallestRing},
                                         {.type = Type::kFinish}};
  for (const RecordFrame& record : records) {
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

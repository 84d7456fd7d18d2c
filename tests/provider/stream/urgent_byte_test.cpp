// The proof with a server that the client has no reason to trust.
#include <sys/socket.h>

#include "provider/stream/token.hpp"
#include "tests/provider/stream/fixture.hpp"

namespace ibwsd::test {
namespace {

using Sign = record::Propose::Sign;

class UrgentByte : public StreamTest {
 protected:
  UrgentByte() : StreamTest({.order = Proof::Order::kServerFirst}) {}

  void send_raw(std::byte byte, int flags) {
    IoCursor from(std::span<const std::byte>(&byte, 1));
    client.anchor.send(from, flags);
    run_all(client, Event::kTransmit);
  }
  static std::vector<std::byte> read_all_of(auto read) {
    std::vector<std::byte> bytes(100);
    IoCursor into(bytes);
    while (read(into) > 0) {
    }
    bytes.resize(bytes.size() - into.remaining());
    return bytes;
  }
  std::vector<std::byte> read_by_stream() {
    return read_all_of([&](IoCursor& into) { return server.stream->read(into, false); });
  }
  std::vector<std::byte> read_by_kernel() {
    return read_all_of([&](IoCursor& into) { return server.anchor.receive(into, 100, false); });
  }
  void propose_to_server(uint64_t offset, Sign sign) {
    client.link.stop();
    forge(server, record::Propose{offset, End::token(0x70), sign}.frame());
  }
};

// What the kernel has queued takes longer to arrive than any PROPOSE holds the sends.
TEST(UrgentByteBehindAFlood, IsSentOnceTheQueueHasDrained) {
  World world({.anchor_buffer = 100'000, .order = Proof::Order::kServerFirst});
  const auto flood = [&] {
    while (world.settle(), world.client.write(SIZE_MAX) > 0) {
    }
  };
  flood();
  ASSERT_EQ(world.server.read(100'000), 100'000);
  flood();
  world.offload();
  for (int tick = 0; tick < 1000 && !world.client.stream->offloaded(); ++tick) {
    world.server.read(1000);
    world.pass_ticks(1);
    flood();
  }
  EXPECT_TRUE(world.client.stream->offloaded());
  EXPECT_EQ(world.server.failure, "");
}

TEST_F(UrgentByte, CostsTheAnchorOneByteMore) {
  ASSERT_EQ(client.write(5), 5);
  offload();
  pass_ticks(2);
  EXPECT_TRUE(client.stream->offloaded() && server.stream->offloaded());
  expect_both_ways_work();
  EXPECT_EQ(client.anchor.sent, 5 + 1 + sizeof(Token));
  EXPECT_EQ(server.anchor.sent, sizeof(Token));
  EXPECT_FALSE(client.anchor.is_outstanding() || server.anchor.is_outstanding());
}

TEST_F(UrgentByte, ProgramOfTheServerIsNotToldOfIt) {
  ASSERT_EQ(client.write(5), 5);
  settle();
  client.start_proof();
  settle({Event::kAnchorReady});
  ASSERT_NE(server.anchor.events() & POLLPRI, 0);
  EXPECT_EQ(server.stream->events(1) & POLLPRI, 0);
}

TEST_F(UrgentByte, NoRecordOfAFalseServerAddsAByteToWhatThePlainOneReads) {
  for (uint8_t type = 0; type <= static_cast<uint8_t>(Type::kLast); ++type) {
    for (const uint64_t offset : {0, 3, 4}) {
      SCOPED_TRACE(testing::Message() << "type " << int{type} << " at " << offset);
      World world({.order = Proof::Order::kServerFirst});
      world.server.link.stop();
      ASSERT_EQ(world.client.write(3), 3);
      world.client.start_proof();
      forge(world.client, record::Expecting{3}.frame());
      forge(world.client, {.type = Type{type}, .offset = offset, .value = kSmallestRing});
      forge(world.client, record::Expecting{4}.frame());
      EXPECT_EQ(world.client.anchor.urgent_sends, 1);
      EXPECT_EQ(world.client.anchor.sent, 4);
    }
  }
}

TEST_F(UrgentByte, IsNotSentAgainUntilTheServerIsProven) {
  client.anchor.set_outstanding(true);
  client.start_proof();
  settle();
  EXPECT_EQ(client.anchor.sent + server.anchor.sent, 0);
  expect_on_kernel();
}

TEST_F(UrgentByte, EarlierOneServesIfTheServerHasSeenIt) {
  client.anchor.set_outstanding(true);
  server.anchor.set_outstanding(true);
  offload();
  EXPECT_TRUE(client.stream->offloaded() && server.stream->offloaded());
  EXPECT_EQ(client.anchor.urgent_sends, 0);
}

TEST_F(UrgentByte, OneThatCameBeforeItsProposalProvesNothing) {
  send_raw(token::kUrgentByte, MSG_OOB);
  propose_to_server(0, Sign::kUrgentByte);
  propose_to_server(0, Sign::kUrgentByteSent);
  EXPECT_TRUE(read_by_stream().empty());
  propose_to_server(0, Sign::kEarlierUrgentByte);
  EXPECT_EQ(server.link.count_sent(Type::kPropose), 0);
}

TEST_F(UrgentByte, IsNotSentToASocketThatItWouldHarm) {
  server.anchor.takes_urgent_data = false;
  client.start_proof();
  settle();
  EXPECT_EQ(client.anchor.sent, 0);
  EXPECT_EQ(server.stream->reason(), IBWSD_REASON_PROOF_FAILED);
  expect_on_kernel();
}

TEST_F(UrgentByte, OrdinaryByteOfItsValueIsTheProgramsAndProvesNothing) {
  propose_to_server(0, Sign::kUrgentByte);
  send_raw(token::kUrgentByte, 0);
  server.stream->close_link();
  settle();
  EXPECT_EQ(read_by_stream(), std::vector{token::kUrgentByte});
  EXPECT_EQ(server.link.count_sent(Type::kPropose), 0);
}

TEST_F(UrgentByte, OrdinaryByteOfItsValueFromAClientThatHasNotWaitedIsThePrograms) {
  propose_to_server(0, Sign::kUrgentByte);
  send_raw(token::kUrgentByte, 0);
  EXPECT_TRUE(read_by_stream().empty());
  server.stream->take_changes();
  server.stream->on_record(record::Propose{1, End::token(0x70), Sign::kUrgentByte}.frame());
  EXPECT_NE(server.stream->take_changes() & kReadable, 0);
  EXPECT_EQ(read_by_stream(), std::vector{token::kUrgentByte});
}

TEST_F(UrgentByte, OrdinaryByteOfItsValueThatBeginsAMessageIsTheProgramsAndProvesNothing) {
  propose_to_server(0, Sign::kUrgentByte);
  propose_to_server(0, Sign::kUrgentByteSent);
  send_raw(token::kUrgentByte, 0);
  send_raw(std::byte{'a'}, 0);
  EXPECT_EQ(read_by_stream(), (std::vector{token::kUrgentByte, std::byte{'a'}}));
  EXPECT_EQ(server.link.count_sent(Type::kPropose), 0);
}

TEST_F(UrgentByte, OrdinaryByteOfItsValueThatEndsAMessageIsTheProgramsAndProvesNothing) {
  propose_to_server(1, Sign::kUrgentByte);
  propose_to_server(1, Sign::kUrgentByteSent);
  send_raw(std::byte{'a'}, 0);
  send_raw(token::kUrgentByte, 0);
  EXPECT_EQ(read_by_stream(), (std::vector{std::byte{'a'}, token::kUrgentByte}));
  EXPECT_EQ(server.link.count_sent(Type::kPropose), 0);
}

TEST_F(UrgentByte, LoneByteOfAnotherValueIsThePrograms) {
  propose_to_server(0, Sign::kUrgentByte);
  send_raw(std::byte{'a'}, 0);
  EXPECT_EQ(read_by_stream(), std::vector{std::byte{'a'}});
}

TEST_F(UrgentByte, OneWhoseMarkIsClearedIsStrippedAndProvesNothing) {
  client.anchor.route_clears_marks = true;
  ASSERT_EQ(client.write(5), 5);
  client.start_proof();
  settle();
  EXPECT_EQ(client.anchor.urgent_sends, 1);
  EXPECT_EQ(server.anchor.sent, 0);
  EXPECT_EQ(server.stream->reason(), IBWSD_REASON_PROOF_FAILED);
  expect_on_kernel();
}

TEST_F(UrgentByte, ProgramsSendsWaitUntilTheServerHasSeenIt) {
  client.start_proof();
  settle({Event::kTransmit});
  ASSERT_EQ(client.anchor.urgent_sends, 1);
  EXPECT_EQ(client.write(5), -EAGAIN);
  settle();
  EXPECT_EQ(client.write(5), 5);
}

TEST_F(UrgentByte, ProgramsOwnStaysUrgentAndProvesNothing) {
  propose_to_server(0, Sign::kUrgentByte);
  send_raw(std::byte{'!'}, MSG_OOB);
  EXPECT_NE(server.stream->events(1) & POLLPRI, 0);
  EXPECT_EQ(server.link.count_sent(Type::kPropose), 0);
  EXPECT_TRUE(read_by_kernel().empty());
}

TEST_F(UrgentByte, IsStrippedThoughTheProgramsOwnHasMadeItOrdinary) {
  propose_to_server(1, Sign::kUrgentByte);
  send_raw(std::byte{'a'}, 0);
  send_raw(token::kUrgentByte, MSG_OOB);
  send_raw(std::byte{'!'}, MSG_OOB);
  send_raw(std::byte{'b'}, 0);
  EXPECT_EQ(read_by_stream(), (std::vector{std::byte{'a'}, std::byte{'b'}}));
}

}  // namespace
}  // namespace ibwsd::test

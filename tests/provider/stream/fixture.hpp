#pragma once

#include <gtest/gtest.h>

#include "tests/provider/stream/world.hpp"

namespace ibwsd::test {

using Type = RecordFrame::Type;

// Whatever else a test looks for, no end may read a wrong byte or write outside a ring.
class StreamTest : public testing::Test, public World {
 protected:
  explicit StreamTest(const Options& options = {}) : World(options) {}

  void TearDown() override {
    EXPECT_EQ(client.failure + server.failure, "");
    EXPECT_FALSE(client.link.trespassed || server.link.trespassed);
  }

  static void run_all(End& end, Event event) {
    while (end.can(event)) {
      end.run(event);
    }
  }
  static void forge(End& to, const RecordFrame& control) {
    to.stream->on_record(control);
    to.follow();
  }
  // Gives the result that ended the reading.
  IoResult read_all(End& end) {
    IoResult got = 0;
    do {
      settle();
      got = end.read();
    } while (got > 0);
    return got;
  }
  void expect_both_ways_work() {
    EXPECT_EQ(client.write(10), 10);
    EXPECT_EQ(server.write(10), 10);
    EXPECT_EQ(read_all(client), -EAGAIN);
    EXPECT_EQ(read_all(server), -EAGAIN);
    EXPECT_EQ(client.received, server.written);
    EXPECT_EQ(server.received, client.written);
  }
  void expect_on_kernel() {
    expect_both_ways_work();
    EXPECT_TRUE(client.stream->on_kernel());
    EXPECT_TRUE(server.stream->on_kernel());
  }
};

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

}  // namespace ibwsd::test

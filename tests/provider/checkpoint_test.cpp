// What a holder learns of the last owner: from its checkpoint, and from the kernel.
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <poll.h>

#include "provider/socket/checkpoint_store.hpp"
#include "provider/transport/kernel/kernel_anchor.hpp"

namespace ibwsd {
namespace {

class Checkpoints : public testing::Test {
 protected:
  Checkpoints() {
    for (size_t at = 0; at < bytes_.size(); ++at) {
      bytes_[at] = static_cast<std::byte>(at % 251);
    }
  }
  ByteWindow window(size_t begin, size_t end) const {
    const auto all = std::span(bytes_).subspan(begin, end - begin);
    return {begin, {all.first(all.size() / 3), all.subspan(all.size() / 3)}};
  }
  void expect_loaded(size_t begin, size_t end) {
    const auto saved = CheckpointStore(*arena, shared, current_lease()).load();
    ASSERT_TRUE(saved);
    EXPECT_EQ(saved->windows[0].begin, begin);
    EXPECT_TRUE(
        std::ranges::equal(saved->windows[0].bytes, std::span(bytes_).subspan(begin, end - begin)));
  }

  Lease current_lease() { return {lease, lease.word}; }
  CheckpointStore take_over() {
    ++lease.word;
    CheckpointStore successor(*arena, shared, current_lease());
    successor.claim();
    return successor;
  }

  Lease::Shared lease{1};
  std::shared_ptr<OwnerArena> arena = OwnerArena::create(1);
  CheckpointStore::Shared shared{};
  CheckpointStore store{*arena, shared, current_lease()};

 private:
  std::vector<std::byte> bytes_ = std::vector<std::byte>(1 << 20);
};

TEST_F(Checkpoints, AWindowMovesRoundItsRing) {
  for (size_t last = 0; last < 200'000; last += 17'770) {
    store.discard(CheckpointStore::Current::kLost);
    ASSERT_TRUE(store.commit({}, {window(0, 3000)}));
    for (size_t begin = 0; begin <= last; begin += 1777) {
      ASSERT_TRUE(store.move_window(0, window(begin, begin + 3000)));
    }
    expect_loaded(last, last + 3000);
  }
}

TEST_F(Checkpoints, AWithdrawnOneIsLostUntilItIsRestored) {
  ASSERT_TRUE(store.commit({}, {window(0, 100)}));
  ASSERT_TRUE(store.withdraw());
  EXPECT_FALSE(CheckpointStore(*arena, shared, current_lease()).load());
  ASSERT_TRUE(store.move_window(0, window(50'000, 50'200)));
  ASSERT_TRUE(store.restore());
  expect_loaded(50'000, 50'200);
}

TEST_F(Checkpoints, AWriterAddsNothingOnceAnotherHasLoaded) {
  ASSERT_TRUE(store.commit({}, {window(0, 100)}));
  ASSERT_TRUE(store.move_read(7));
  expect_loaded(0, 100);
  EXPECT_FALSE(store.move_window(0, window(0, 200)));
  EXPECT_FALSE(store.move_window(0, window(50, 100)));
  EXPECT_FALSE(store.move_read(9));
  expect_loaded(0, 100);
  EXPECT_EQ(CheckpointStore(*arena, shared, current_lease()).load()->consumed, 7);
}

TEST_F(Checkpoints, AFormerWriterLeavesTheSameOffsetsOfALaterVersionAlone) {
  ASSERT_TRUE(store.commit({}, {window(0, 100)}));
  CheckpointStore successor = take_over();
  ASSERT_TRUE(successor.load());
  ASSERT_TRUE(successor.commit({}, {window(0, 100)}));
  ASSERT_TRUE(successor.commit({}, {window(0, 100)}));
  EXPECT_FALSE(store.move_window(0, window(0, 200)));
  EXPECT_FALSE(store.move_read(9));
  expect_loaded(0, 100);
  EXPECT_EQ(successor.load()->consumed, 0);
}

TEST_F(Checkpoints, AFormerWriterNeitherCommitsNorDiscardsNorLoads) {
  ASSERT_TRUE(store.commit({}, {window(0, 100)}));
  CheckpointStore successor = take_over();
  EXPECT_FALSE(store.commit({}, {window(0, 200)}));
  ASSERT_TRUE(successor.commit({}, {window(10, 100)}));
  store.discard(CheckpointStore::Current::kLost);
  EXPECT_FALSE(store.load());
  EXPECT_TRUE(successor.move_window(0, window(10, 150)));
  expect_loaded(10, 150);
}

TEST_F(Checkpoints, AWindowThatOutgrowsItsRingTakesACommit) {
  ASSERT_TRUE(store.commit({}, {window(0, 10)}));
  EXPECT_FALSE(store.move_window(0, window(5, 300'000)));
  expect_loaded(0, 10);
  ASSERT_TRUE(store.commit({}, {window(5, 300'000)}));
  expect_loaded(5, 300'000);
  store.discard(CheckpointStore::Current::kLost);
  EXPECT_FALSE(store.load());
}

// Whether a FIN comes before the reset, whether a byte is unread, and whether the error is taken.
class ResetAnchor : public testing::TestWithParam<std::tuple<bool, bool, bool>> {};

TEST_P(ResetAnchor, KnowsWhetherItHadAFin) {
  const auto [fin, unread, taken] = GetParam();
  const PrivateFd listener(socket(AF_INET, SOCK_STREAM, 0));
  const PrivateFd client(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(listener.get(), name, size), 0);
  ASSERT_EQ(listen(listener.get(), 1), 0);
  ASSERT_EQ(getsockname(listener.get(), name, &size), 0);
  ASSERT_EQ(connect(client.get(), name, size), 0);
  const PrivateFd server(accept(listener.get(), nullptr, nullptr));
  ASSERT_EQ(send(server.get(), "x", unread ? 1 : 0, 0), unread ? 1 : 0);
  if (fin) {
    shutdown(server.get(), SHUT_WR);
  }
  KernelAnchor(server.get()).reset();
  pollfd hang_up{client.get(), 0, 0};
  ASSERT_EQ(poll(&hang_up, 1, -1), 1);

  KernelAnchor anchor(client.get());
  if (taken) {
    EXPECT_NE(anchor.option(SOL_SOCKET, SO_ERROR), 0);
  }
  EXPECT_TRUE(anchor.counts().ended);
  EXPECT_EQ(anchor.got_fin(), fin);
  EXPECT_EQ(anchor.counts().read, fin ? 1 : 0);
}

INSTANTIATE_TEST_SUITE_P(, ResetAnchor,
                         testing::Combine(testing::Bool(), testing::Bool(), testing::Bool()));

}  // namespace
}  // namespace ibwsd

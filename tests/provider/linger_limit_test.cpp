// A peer's descriptors must block neither whoever receives them, nor whoever closes the socket that
// they are queued in.
#include "provider/support/linger_limit.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "provider/support/exposed_socket.hpp"
#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"
#include "provider/support/shared_memory.hpp"
#include "tests/provider/lingering_socket.hpp"

namespace ibwsd {
namespace {

class PassedDescriptors : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(listen(listener_.get(), 1), 0);
    stranger_ = name_.connect();
    ASSERT_TRUE(stranger_);
  }

  const LocalName name_ = LocalName::abstract(concat("ibwsd-linger-test/", getpid()));
  PrivateFd listener_ = name_.bind();
  PrivateFd stranger_;
  LingeringSocket lingering_;
  std::array<std::byte, 8> bytes_{};
};

TEST_F(PassedDescriptors, DoNotHoldUpTheCloseOfALine) {
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  EXPECT_TRUE(accept_local(listener_.get()));
  lingering_.expect_closed();
}

TEST_F(PassedDescriptors, DoNotHoldUpTheCloseOfAListenerWhoseCallerWaits) {
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  listener_ = {};
  lingering_.expect_closed();
}

TEST_F(PassedDescriptors, DoNotHoldUpTheCloseOfALineFromBehindEmptyMessages) {
  for (int count = 0; count < 3; ++count) {
    ASSERT_EQ(send(stranger_.get(), "", 0, 0), 0);
  }
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  EXPECT_TRUE(accept_local(listener_.get()));
  lingering_.expect_closed();
}

TEST_F(PassedDescriptors, DoNotHoldUpTheCloseOfALineThatTheStrangerHasReset) {
  PrivateFd line = accept_local(listener_.get());
  ASSERT_EQ(send(line.get(), "?", 1, 0), 1);
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  stranger_ = {};
  line = {};
  lingering_.expect_closed();
}

TEST_F(PassedDescriptors, DoNotHoldUpTheCloseOfAListenerWithNoDescriptorToSpare) {
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const rlimit none{0, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
  listener_ = {};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &before), 0);
  lingering_.expect_closed();
}

// As a child has that is starting a program, and whose exec would make the last close.
TEST_F(PassedDescriptors, AreNotLeftInACopyOfAClosedLine) {
  PrivateFd line = accept_local(listener_.get());
  const UniqueFd copy(dup(line.get()));
  ASSERT_EQ(send(line.get(), "?", 1, 0), 1);
  ASSERT_EQ(send(stranger_.get(), "", 0, 0), 0);
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  stranger_.on_handed_over();
  stranger_ = {};
  line = {};
  lingering_.expect_closed();
}

TEST_F(PassedDescriptors, AreNotLeftInACopyOfAClosedListener) {
  const UniqueFd copy(dup(listener_.get()));
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  listener_ = {};
  lingering_.expect_closed();
  EXPECT_FALSE(name_.connect());
}

TEST_F(PassedDescriptors, LeaveAListenerThatIsHandedOverWorking) {
  const UniqueFd copy(dup(listener_.get()));
  listener_.on_handed_over();
  listener_ = {};
  EXPECT_TRUE(accept_local(copy.get()));
}

TEST_F(PassedDescriptors, AreClosedOnceReceived) {
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  const PrivateFd line = accept_local(listener_.get());
  EXPECT_EQ(receive_with_fds(line.get(), bytes_).descriptors.size(), 1);
  lingering_.expect_closed();
}

TEST_F(PassedDescriptors, AreClosedByAThreadThatKeepsItsTimer) {
  const LingerTimer timer;
  const PrivateFd line = accept_local(listener_.get());
  for (int count = 0; count < 2; ++count) {
    LingeringSocket lingering;
    ASSERT_TRUE(lingering.pass(stranger_.get()));
    EXPECT_EQ(receive_with_fds(line.get(), bytes_).descriptors.size(), 1);
    lingering.expect_closed();
  }
  EXPECT_EQ(poll(nullptr, 0, 60), 0) << "the timer is still set";
}

TEST_F(PassedDescriptors, AreNotQueuedWhileNewMessagesAreDropped) {
  const PrivateFd line = accept_local(listener_.get());
  for (const bool drops : {true, false}) {
    drop_new_messages(line.get(), drops);
    ASSERT_TRUE(send_with_fds(stranger_.get(), bytes_, {listener_.get()}));
    EXPECT_EQ(peek_message(line.get(), bytes_).has_descriptors, !drops);
  }
}

TEST_F(PassedDescriptors, AreClosedIfThereAreTooMany) {
  ASSERT_TRUE(lingering_.pass(stranger_.get(), 1, 100));
  const PrivateFd line = accept_local(listener_.get());
  EXPECT_GT(receive_with_fds(line.get(), bytes_).descriptors.size(), kMostPassed);
  lingering_.expect_closed();
}

TEST_F(PassedDescriptors, AreClosedIfTheProcessHasNoRoom) {
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  const PrivateFd line = accept_local(listener_.get());
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const rlimit none{0, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
  const FdMessage received = receive_with_fds(line.get(), bytes_);
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &before), 0);
  EXPECT_EQ(received.size, 1);
  EXPECT_TRUE(received.descriptors.empty());
  lingering_.expect_closed();
}

TEST_F(PassedDescriptors, StayQueuedAfterAPeek) {
  ASSERT_TRUE(lingering_.pass(stranger_.get()));
  const PrivateFd line = accept_local(listener_.get());
  for (int count = 0; count < 2; ++count) {
    const PeekedMessage message = peek_message(line.get(), bytes_);
    EXPECT_EQ(message.size, 1);
    EXPECT_TRUE(message.has_descriptors);
  }
}

TEST_F(PassedDescriptors, AreExposedUnlessTheyCannotLinger) {
  const auto memory = SharedMemory::create("test", 1);
  const UniqueFd path(open("/", O_PATH));
  ASSERT_TRUE(send_with_fds(stranger_.get(), bytes_, {memory->get(), path.get(), listener_.get()}));
  const FdMessage received = receive_with_fds(accept_local(listener_.get()).get(), bytes_);
  ASSERT_EQ(received.descriptors.size(), 3);
  EXPECT_FALSE(received.descriptors[0].is_exposed());
  EXPECT_FALSE(received.descriptors[1].is_exposed());
  EXPECT_TRUE(received.descriptors[2].is_exposed());
}

// In a process that has never had a second thread, the signal would be fatal.
TEST(LingerLimitDeathTest, NeverEndsItsProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto outlast_limit = [] {
    const LingerLimit limit;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    _exit(0);
  };
  EXPECT_EXIT(outlast_limit(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace ibwsd

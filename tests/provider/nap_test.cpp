// A waiter outlasts a lost wake-up, only late. So these sleep without its limit, and would hang.
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <latch>
#include <thread>

#include "provider/link/shm_link.hpp"
#include "tests/provider/running_loop.hpp"

namespace ibwsd {
namespace {

constexpr Duration kForEver = std::chrono::hours(1);

// The two ends of a link, each with its own mapping.
class Napping : public testing::Test, LinkUser {
 protected:
  void SetUp() override {
    ASSERT_TRUE(hub_.open(loop()));
    std::array<int, 2> bells{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, bells.data()), 0);
    const auto file = SharedMemory::create("channel", ShmChannel::kMemorySize);
    for (const int side : {0, 1}) {
      channels_[side] = *hub_.add(std::move(*SharedMemory::map(*file, ShmChannel::kMemorySize)),
                                  side, PrivateFd(bells[side]));
    }
    reader_ = make_end(0);
    nap_ = reader_->nap();
  }
  void TearDown() override {
    loop().call([&] { hub_.stop_events(); });
  }

  std::unique_ptr<ShmLink> make_end(int side) {
    return std::make_unique<ShmLink>(hub_, channels_[side], 1,
                                     std::move(*SharedMemory::map(file_, ShmLink::kMemorySize)),
                                     static_cast<LinkUser&>(*this), [] {});
  }
  void expect_to_wake_all(const auto& action) {
    constexpr int kNappers = 3;
    std::latch announced(kNappers);
    std::array<std::jthread, kNappers> nappers;
    for (std::jthread& napper : nappers) {
      napper = std::jthread([&] {
        const Nap::Ticket ticket = nap_->announce();
        announced.count_down();
        EXPECT_TRUE(nap_->sleep(ticket, kForEver));
      });
    }
    announced.wait();
    action();
  }

  Mutex& mutex() override { return user_mutex_; }
  void after_link_events() override {}
  bool serve_spinning_read(size_t /*size*/, Stamp /*stamp*/) override { return false; }

  Mutex user_mutex_;
  Mutex hub_mutex_;
  std::atomic<int> interest_ = 0;
  ShmHub hub_{{hub_mutex_, interest_}};
  std::array<std::shared_ptr<ShmChannel>, 2> channels_;
  PrivateFd file_ = std::move(*SharedMemory::create("link", ShmLink::kMemorySize));
  std::unique_ptr<ShmLink> reader_;
  std::shared_ptr<Nap> nap_;
};

// A release without naps leaves their memory as it found it.
TEST_F(Napping, IsAttendedOnlyFromThePeersWordToTheLinksEnd) {
  EXPECT_FALSE(nap_->attended());
  const auto writer = make_end(1);
  EXPECT_TRUE(nap_->attended());
  expect_to_wake_all([&] {
    reader_->stop();
    reader_.reset();
  });
  EXPECT_FALSE(nap_->attended());
}

TEST_F(Napping, EndsAtDataAndAtARecord) {
  const auto writer = make_end(1);
  const std::array<std::byte, 1> byte{};
  for (int round = 0; round < 50; ++round) {
    expect_to_wake_all([&] { EXPECT_TRUE(writer->write(byte, 0, {}, 0, {})); });
    expect_to_wake_all([&] { writer->send({}); });
  }
}

TEST_F(Napping, ALaterNapperDoesNotReviveATicket) {
  for (const auto wake : {&Nap::on_posted, &Nap::wake}) {
    const Nap::Ticket ticket = nap_->announce();
    (*nap_.*wake)();
    EXPECT_NE(nap_->announce(), ticket);
    EXPECT_TRUE(nap_->sleep(ticket, kForEver));
  }
}

}  // namespace
}  // namespace ibwsd

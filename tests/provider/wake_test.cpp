// How a shared-memory peer wakes a sleeping thread. No thread reads the line here.
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <bit>
#include <latch>
#include <thread>

#include "provider/support/local_socket.hpp"
#include "provider/transport/shm/shm_link.hpp"
#include "tests/provider/lingering_socket.hpp"

namespace ibwsd {
namespace {

constexpr Duration kForEver = std::chrono::hours(1);

struct UnixPair {
  UnixPair() {
    std::array<int, 2> made{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, made.data()), 0);
    ends = {UniqueFd(made[0]), UniqueFd(made[1])};
  }

  std::array<UniqueFd, 2> ends;
};

// The two ends of a link, each with its own mapping.
class Waking : public testing::Test, LinkUser {
 protected:
  void SetUp() override {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), 0);
    const auto file = SharedMemory::create("channel", ShmChannel::kMemorySize);
    for (const int side : {0, 1}) {
      lines_[side] = std::make_shared<const PrivateFd>(ends[side]);
      channels_[side] = hub_.add(std::move(*SharedMemory::map(*file, ShmChannel::kMemorySize)),
                                 side, lines_[side]);
    }
    reader_ = make_end(0);
    writer_ = make_end(1);
    futex_ = reader_->futex();
  }

  std::unique_ptr<ShmLink> make_end(int side) {
    return std::make_unique<ShmLink>(hub_, channels_[side], 1,
                                     std::move(*SharedMemory::map(file_, ShmLink::kMemorySize)),
                                     static_cast<LinkUser&>(*this), [] {});
  }
  void expect_to_wake_all(const auto& action) {
    constexpr int kSleepers = 3;
    std::latch announced(kSleepers);
    std::array<std::jthread, kSleepers> sleepers;
    for (std::jthread& sleeper : sleepers) {
      sleeper = std::jthread([&] {
        const ShmFutex::Ticket ticket = futex_->announce();
        announced.count_down();
        EXPECT_TRUE(futex_->sleep(ticket, kForEver));
      });
    }
    announced.wait();
    action();
  }

  // As a stream sees it. No other thread uses the link, so its lock is not needed.
  static PeerLink& as_link(const std::unique_ptr<ShmLink>& link) { return *link; }
  void write() {
    const std::array<std::byte, 1> byte{};
    EXPECT_TRUE(as_link(writer_).write(byte, 0, {}, 0, {}));
  }
  WakeSocket route_to_new_socket() {
    WakeSocket socket = WakeSocket::acquire();
    as_link(reader_).route_wakes(socket.mask());
    EXPECT_TRUE(adopts_wake_socket(1));
    return socket;
  }
  void count_sleeper(const WakeSocket& socket, int change) {
    hub_.locked([&] { hub_.count_sleeper(socket.mask(), change); });
  }
  static ssize_t take_bytes(int fd) {
    std::array<std::byte, 16> bytes{};
    return std::max<ssize_t>(recv(fd, bytes.data(), bytes.size(), MSG_DONTWAIT), 0);
  }
  static ssize_t take_rings(const WakeSocket& socket) { return take_bytes(socket.fd()); }
  bool service_is_woken() { return take_bytes(lines_[0]->get()) > 0; }

  void pass_wake_socket(int socket) {
    EXPECT_TRUE(send_with_fds(lines_[1]->get(), std::array{std::byte{7}}, {socket}));
  }
  bool adopts_wake_socket(int side) {
    std::array<std::byte, 1> number{};
    FdMessage got = receive_with_fds(lines_[side]->get(), number);
    return !got.descriptors.empty() &&
           channels_[side]->adopt_wake_socket(std::to_integer<int>(number[0]),
                                              std::move(got.descriptors[0]));
  }

  Mutex& mutex() override { return user_mutex_; }
  void after_link_events() override {}
  bool serve_spinning_read(size_t /*size*/, ImmData /*imm*/) override { return false; }

  Mutex user_mutex_{LockRank::kSocket};
  Mutex hub_mutex_{LockRank::kEventSource};
  std::atomic<int> interest_ = 0;
  std::atomic<int> sleepers_ = 0;
  ShmHub hub_{{hub_mutex_, interest_, sleepers_}};
  std::array<std::shared_ptr<const PrivateFd>, 2> lines_;
  std::array<std::shared_ptr<ShmChannel>, 2> channels_;
  PrivateFd file_ = std::move(*SharedMemory::create("link", ShmLink::kMemorySize));
  std::unique_ptr<ShmLink> reader_;
  std::unique_ptr<ShmLink> writer_;
  std::shared_ptr<ShmFutex> futex_;
};

TEST_F(Waking, FutexSleepEndsWithTheLink) {
  expect_to_wake_all([&] {
    reader_->stop();
    reader_.reset();
  });
}

TEST_F(Waking, FutexSleepEndsAtDataAndAtARecord) {
  for (int round = 0; round < 50; ++round) {
    expect_to_wake_all([&] { write(); });
    expect_to_wake_all([&] { as_link(writer_).send({}); });
  }
}

TEST_F(Waking, ALaterSleeperDoesNotReviveATicket) {
  const std::array<std::function<void()>, 2> ways{[&] { write(); }, [&] { futex_->wake(); }};
  for (const auto& wake : ways) {
    const ShmFutex::Ticket ticket = futex_->announce();
    wake();
    EXPECT_NE(futex_->announce(), ticket);
    EXPECT_TRUE(futex_->sleep(ticket, kForEver));
  }
}

TEST_F(Waking, DataWakesOnlyTheSocketThatSleepsOnItsLink) {
  const WakeSocket routed = route_to_new_socket();
  const WakeSocket other = WakeSocket::acquire();
  count_sleeper(other, 1);
  write();
  EXPECT_EQ(take_rings(routed), 0) << "nobody sleeps on it";

  count_sleeper(routed, 1);
  write();
  write();
  EXPECT_EQ(take_rings(routed), 1);
  EXPECT_EQ(take_rings(other), 0);
  EXPECT_FALSE(service_is_woken());
}

TEST_F(Waking, ASleeperThatIsLeftIsWokenByTheNextMessage) {
  const WakeSocket socket = route_to_new_socket();
  count_sleeper(socket, 1);
  count_sleeper(socket, 1);
  for (const int bytes : {1, 1, 0}) {
    write();
    EXPECT_EQ(take_rings(socket), bytes);
    count_sleeper(socket, -1);
  }
}

TEST_F(Waking, ThePeerWakesTheServiceThreadUntilItHasTheSocket) {
  const WakeSocket socket = WakeSocket::acquire();
  as_link(reader_).route_wakes(socket.mask());
  count_sleeper(socket, 1);
  write();
  EXPECT_EQ(take_rings(socket), 0);
  EXPECT_TRUE(service_is_woken());
}

TEST_F(Waking, ASocketThatAPeerHasShutDownIsLeftToTheServiceThread) {
  const WakeSocket socket = route_to_new_socket();
  shutdown(WakeSocket::end_for_peers(std::countr_zero(socket.mask())), SHUT_WR);
  socket.drain();
  EXPECT_EQ(socket.fd(), -1);
  count_sleeper(socket, 1);
  write();
  EXPECT_TRUE(service_is_woken());
  EXPECT_EQ(hub_.locked([&] { return channels_[0]->woken_by_peer(); }), 0);
}

TEST_F(Waking, ASocketThatComesTwiceIsRefused) {
  for (const bool first : {true, false}) {
    pass_wake_socket(UnixPair().ends[0].get());
    EXPECT_EQ(adopts_wake_socket(0), first);
  }
}

TEST_F(Waking, AnotherKindOfSocketIsRefused) {
  LingeringSocket lingering;
  ASSERT_TRUE(lingering.pass(lines_[1]->get(), 7));
  EXPECT_FALSE(adopts_wake_socket(0));
  lingering.expect_closed();
}

TEST_F(Waking, APeersWakeSocketHoldsNoDescriptors) {
  const UnixPair pair;
  LingeringSocket lingering;
  ASSERT_TRUE(lingering.pass(pair.ends[1].get()));
  pass_wake_socket(pair.ends[0].get());
  EXPECT_TRUE(adopts_wake_socket(0));
  lingering.expect_closed();
  EXPECT_FALSE(LingeringSocket().pass(pair.ends[1].get(), 1, 0, MSG_NOSIGNAL));
}

TEST_F(Waking, ASocketThatFindsTheLineFullGoesWithTheNextRoute) {
  while (send(lines_[0]->get(), "", 1, MSG_DONTWAIT) == 1) {
  }
  const WakeSocket socket = WakeSocket::acquire();
  as_link(reader_).route_wakes(socket.mask());
  while (take_bytes(lines_[1]->get()) > 0) {
  }
  as_link(reader_).route_wakes(0);
  as_link(reader_).route_wakes(socket.mask());
  EXPECT_TRUE(adopts_wake_socket(1));
}

// A new socket, as Linux makes it before it has SO_PASSRIGHTS.
WakeSocket socket_that_takes_descriptors() {
  constexpr int kPassRights = 83;
  std::array<sock_filter, 6> steps{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_setsockopt, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JEQ, kPassRights, 0, 1),
      BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOPROTOOPT),
      BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter{steps.size(), steps.data()};
  WakeSocket::forget_after_fork();
  WakeSocket made;
  std::thread([&] {
    EXPECT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    EXPECT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
    made = WakeSocket::acquire();
  }).join();
  return made;
}

TEST(WakeSockets, ADescriptorIsRefusedOrShutsTheSocketDown) {
  const WakeSocket socket = WakeSocket::acquire();
  LingeringSocket lingering;
  const bool passed = lingering.pass(WakeSocket::end_for_peers(std::countr_zero(socket.mask())));
  EXPECT_EQ(socket.drain(), passed);
  EXPECT_EQ(socket.fd() < 0, passed);
}

TEST(WakeSockets, OnAnOlderKernelADescriptorShutsTheSocketDown) {
  for (const int flags : {0, int{MSG_OOB}}) {
    const WakeSocket socket = socket_that_takes_descriptors();
    const int peers_end = WakeSocket::end_for_peers(std::countr_zero(socket.mask()));
    ASSERT_EQ(send(peers_end, "ab", 2, 0), 2);
    EXPECT_TRUE(socket.drain());
    EXPECT_FALSE(socket.drain());
    EXPECT_GE(socket.fd(), 0);

    LingeringSocket lingering;
    if (!lingering.pass(peers_end, 1, 0, flags)) {
      EXPECT_EQ(flags, MSG_OOB) << "only a kernel without urgent data on Unix sockets refuses it";
      continue;
    }
    EXPECT_TRUE(socket.drain());
    EXPECT_EQ(socket.fd(), -1);
    lingering.expect_closed();
  }
}

TEST(WakeSockets, OnAnOlderKernelTheyAreEmptiedBeforeExec) {
  const WakeSocket socket = socket_that_takes_descriptors();
  const int peers_end = WakeSocket::end_for_peers(std::countr_zero(socket.mask()));
  LingeringSocket lingering;
  ASSERT_TRUE(lingering.pass(peers_end));
  WakeSocket::shut_down_exposed();
  lingering.expect_closed();
  EXPECT_EQ(send(peers_end, "a", 1, MSG_NOSIGNAL), -1);
}

TEST_F(Waking, ADeferredWakeUpWaitsForItsEnd) {
  const WakeSocket socket = route_to_new_socket();
  count_sleeper(socket, 1);
  DeferredWake wake;
  write();
  EXPECT_EQ(take_rings(socket), 0);
  wake.finish();
  EXPECT_EQ(take_rings(socket), 1);
}

}  // namespace
}  // namespace ibwsd

// A holder that is stopped at any instruction, and loses its lease meanwhile.
#include "provider/support/lease.hpp"

#include <gtest/gtest.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "provider/support/checked_system_call.hpp"
#include "provider/support/private_fd.hpp"

namespace ibwsd {
namespace {

class Leases : public testing::Test {
 protected:
  struct Page {
    Lease::Shared lease;
    std::atomic<uint64_t> calls_made;
    std::atomic<bool> has_noticed;
  };

  Leases() { find_rseq_areas(); }
  ~Leases() override { munmap(page, sizeof *page); }
  long count_up(const Lease& lease) const {
    static constexpr uint64_t kOne = 1;
    return lease.system_call(SYS_write, {counter.get(), reinterpret_cast<long>(&kOne), 8});
  }
  uint64_t take_count() const {
    eventfd_t count = 0;
    eventfd_read(counter.get(), &count);
    return count;
  }
  // Counts up whenever it has the lease.
  pid_t start_holder() const {
    if (const pid_t holder = fork(); holder != 0) {
      return holder;
    }
    for (const Lease lease(page->lease, getpid());;) {
      if (count_up(lease) == 8) {
        ++page->calls_made;
      } else {
        page->has_noticed = true;
        std::this_thread::yield();
      }
    }
  }

  Page* const page =
      new (mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))
          Page{};
  const PrivateFd counter{eventfd(0, EFD_NONBLOCK)};
};

TEST_F(Leases, OnlyTheHolderChangesAnything) {
  page->lease.word = 1;
  const Lease holder(page->lease, 1);
  const Lease other(page->lease, 2);
  EXPECT_EQ(count_up(holder), 8);
  EXPECT_EQ(holder.system_call(SYS_close, {-1}), -EBADF);
  EXPECT_EQ(count_up(other), -EAGAIN);
  EXPECT_EQ(take_count(), 1);
  EXPECT_TRUE(holder.update(page->calls_made, [](uint64_t old) { return old + 1; }));
  EXPECT_FALSE(other.update(page->calls_made, [](uint64_t old) { return old + 1; }));
  EXPECT_FALSE(other.change(~0U, 2));
  EXPECT_EQ(page->calls_made, 1);
  EXPECT_EQ(page->lease.word, 1);
}

TEST_F(Leases, AThreadThatRunsIsNotFencedOffWithinASystemCall) {
  const uint32_t word = getpid() | Lease::kInSystemCall;
  page->lease.word = word;
  page->lease.caller = gettid();
  EXPECT_FALSE(Lease(page->lease, 1).fence_off_holder(word));
  EXPECT_EQ(page->lease.word, word);
}

TEST_F(Leases, NoCallOfAStoppedHoldersTakesEffectOnceItIsFencedOff) {
  const pid_t holder = start_holder();
  const Lease successor(page->lease, getpid());
  int taken_within_a_call = 0;
  uint64_t counted = 0;
  for (int round = 0; round < 3000 && !HasFailure(); ++round) {
    const uint64_t before = page->calls_made;
    page->lease.word = holder;
    while (page->calls_made < before + 2) {
      std::this_thread::yield();
    }
    page->has_noticed = false;
    kill(holder, SIGSTOP);
    waitpid(holder, nullptr, WUNTRACED);
    const std::optional<uint32_t> former = successor.fence_off_holder(page->lease.word);
    EXPECT_TRUE(former || page->lease.caller == 0);
    if (former) {
      page->lease.word = getpid();
      taken_within_a_call += (*former & Lease::kInSystemCall) != 0 ? 1 : 0;
    } else {
      page->lease.word |= Lease::kRevoked;
    }
    counted += take_count();
    kill(holder, SIGCONT);
    while (!page->has_noticed) {
      std::this_thread::yield();
    }
    const uint64_t late = take_count();
    EXPECT_TRUE(late == 0 || !former) << "round " << round;
    EXPECT_EQ(counted += late, page->calls_made);
  }
  kill(holder, SIGKILL);
  waitpid(holder, nullptr, 0);
  EXPECT_EQ(taken_within_a_call > 0, rseq_area() != nullptr);
}

}  // namespace
}  // namespace ibwsd

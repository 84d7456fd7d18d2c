// A program must not notice the simulator's thread, since a real adapter needs none.

#include <fcntl.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "tests/sim/harness.hpp"

namespace ibwsd::sim {
namespace {

// Gives the wait status of a child that runs `body` with a device open.
int with_device(const std::function<void(const Adapter&)>& body) {
  return Child([&](Child&) { body(Adapter("a")); }).wait();
}

// A write that nobody answers ends only by the adapter's own timers.
void post_to_nobody(const End& end) {
  end.connect(end.adapter, 0);
  require(end.post(IBV_WR_RDMA_WRITE, {}) == 0, "post");
}

void expect_work_while_asleep(const Adapter& adapter) {
  const End end(adapter);
  post_to_nobody(end);
  EXPECT_EQ(end.next_completion().status, IBV_WC_RETRY_EXC_ERR);
}

void expect_work_while_polling(const Adapter& adapter) {
  const End end(adapter);
  post_to_nobody(end);
  ibv_wc completion{};
  while (ibv_poll_cq(end.cq.get(), 1, &completion) == 0) sched_yield();
  EXPECT_EQ(completion.status, IBV_WC_RETRY_EXC_ERR);
}

int own_namespace(const std::string& name) {
  const int fd = open(("/proc/self/ns/" + name).c_str(), O_RDONLY | O_CLOEXEC);
  require(fd >= 0, "open");
  return fd;
}

TEST(AdapterThread, EndsWithTheProgramsLastThread) {
  // Only a thread of its own can end in glibc's way without unwinding GoogleTest.
  pid_t child = -1;
  std::fflush(nullptr);
  std::thread([&] {
    child = fork();
    if (child != 0) return;
    static const Adapter adapter("a");
    std::atexit([] { _exit(7); });
  }).join();
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, W_EXITCODE(7, 0));
  EXPECT_EQ(with_device([](const Adapter&) { syscall(SYS_exit, 5); }), W_EXITCODE(5, 0));
}

TEST(AdapterThread, IsGoneForEveryCallThatNeedsASingleThread) {
  const auto body = [](const Adapter& adapter) {
    for (int round = 0; round < 200; ++round) {
      ASSERT_EQ(unshare(CLONE_VM), 0) << round;
      ASSERT_EQ(syscall(SYS_unshare, CLONE_THREAD), 0) << round;
    }
    ASSERT_EQ(unshare(CLONE_NEWUSER | CLONE_NEWNS), 0);
    EXPECT_EQ(setns(own_namespace("mnt"), 0), 0);
    EXPECT_EQ(syscall(SYS_setns, own_namespace("mnt"), CLONE_NEWNS), 0);
    EXPECT_EQ(setns(-1, 0), -1);
    EXPECT_EQ(errno, EBADF);
    expect_work_while_asleep(adapter);
  };
  EXPECT_EQ(with_device(body), 0);
}

TEST(AdapterThread, OutlivesANewPidNamespace) {
  const auto body = [](const Adapter& adapter) {
    ASSERT_EQ(unshare(CLONE_NEWUSER | CLONE_NEWPID), 0);
    ASSERT_EQ(unshare(CLONE_NEWNS), 0);
    expect_work_while_asleep(adapter);
    EXPECT_EQ(Child([](Child&) { EXPECT_EQ(getpid(), 1); }).wait(), 0);
  };
  EXPECT_EQ(with_device(body), 0);
}

TEST(AdapterThread, PollsDoItsWorkWhereNoThreadCanStart) {
  const auto body = [](const Adapter& adapter) {
    ASSERT_EQ(unshare(CLONE_NEWUSER | CLONE_NEWPID), 0);
    ASSERT_EQ(unshare(CLONE_THREAD), 0);
    expect_work_while_polling(adapter);
  };
  EXPECT_EQ(with_device(body), 0);
  Child late([](Child&) {
    ASSERT_EQ(unshare(CLONE_NEWUSER | CLONE_NEWPID), 0);
    expect_work_while_polling(Adapter("a"));
  });
  EXPECT_EQ(late.wait(), 0);
}

int act_as_child_of_fork(void* inherited) {
  EXPECT_EQ(static_cast<const End*>(inherited)->ping(), EACCES);
  expect_work_while_asleep(Adapter("a"));
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

TEST(AdapterThread, ACloneWithoutForkHandlersGetsItsOwn) {
  const Adapter adapter("a");
  Link link(adapter, adapter);
  std::vector<std::byte> stack(1 << 20);
  for (const bool raw : {true, false}) {
    std::fflush(nullptr);
    const long child =
        raw ? syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)
            : clone(act_as_child_of_fork, stack.data() + stack.size(), SIGCHLD, &link.near);
    if (child == 0) act_as_child_of_fork(&link.near);
    int status = -1;
    ASSERT_EQ(waitpid(static_cast<pid_t>(child), &status, 0), child);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(probe(link.near), IBV_WC_SUCCESS);
  }
}

}  // namespace
}  // namespace ibwsd::sim

// For a fabric with --no-copy-on-fork. A process chooses once, so each test runs in a child.

#include <sys/mman.h>
#include <sys/wait.h>

#include "tests/sim/harness.hpp"

namespace ibwsd::sim {
namespace {

void fork_once() {
  // The child touches nothing, since it may lack pages of the heap.
  const pid_t child = fork();
  if (child == 0) _exit(0);
  require(waitpid(child, nullptr, 0) == child, "fork");
}

bool child_has(void* page) {
  const pid_t child = fork();
  if (child == 0) _exit(msync(page, 1, MS_ASYNC) == 0 ? 0 : 1);
  int status = 0;
  require(waitpid(child, &status, 0) == child, "fork");
  return status == 0;
}

TEST(OldKernel, ForkSilencesTheParentsQueues) {
  Child process([](Child&) {
    const Adapter a("a");
    const Adapter b("b");
    const Link before(a, b);
    EXPECT_EQ(ibv_fork_init(), EINVAL);
    EXPECT_EQ(ibv_is_fork_initialized(), IBV_FORK_DISABLED);
    ASSERT_EQ(before.near.post(IBV_WR_RDMA_WRITE, {}), 0);
    fork_once();
    ASSERT_EQ(before.near.post(IBV_WR_RDMA_WRITE, {}), 0);
    EXPECT_TRUE(before.near.has_no_completion());
    EXPECT_EQ(probe(Link(a, b).near), IBV_WC_SUCCESS);
    EXPECT_EQ(status_number("sends"), 2);
  });
  EXPECT_EQ(process.wait(), 0);
}

TEST(OldKernel, ForkInitProtectsTheQueuesAndKeepsRegionsFromChildren) {
  Child process([](Child&) {
    const Adapter a("a");
    ASSERT_EQ(ibv_fork_init(), 0);
    EXPECT_EQ(ibv_is_fork_initialized(), IBV_FORK_ENABLED);
    void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Owned<ibv_mr, ibv_dereg_mr> first(ibv_reg_mr(a.pd.get(), page, 1, kAllAccess));
    Owned<ibv_mr, ibv_dereg_mr> second(ibv_reg_mr(a.pd.get(), page, 2, kAllAccess));
    first.reset();
    EXPECT_FALSE(child_has(page));
    second.reset();
    EXPECT_TRUE(child_has(page));

    const Link link(a, a);
    fork_once();
    EXPECT_EQ(probe(link.near), IBV_WC_SUCCESS);
  });
  EXPECT_EQ(process.wait(), 0);
}

}  // namespace
}  // namespace ibwsd::sim

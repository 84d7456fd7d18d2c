#include "preload/system_calls.hpp"

#include <linux/sockios.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>
#include <csignal>

namespace ibwsd {
namespace {

constexpr auto kMayFail = SystemCall::Need::kMayFail;

constexpr SystemCall::Argument argument(unsigned index, uint64_t value) {
  return {index, value};
}

// As glibc passes them.
constexpr uint64_t kThreadFlags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SYSVSEM |
                                  CLONE_SIGHAND | CLONE_THREAD | CLONE_SETTLS |
                                  CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;
constexpr uint64_t kForkFlags = CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | SIGCHLD;

constexpr auto kSystemCalls = std::to_array<SystemCall>({
  // clang-format off
    {SYS_accept4}, {SYS_bind}, {SYS_brk}, {SYS_clock_gettime}, {SYS_clock_nanosleep}, {SYS_close},
    {SYS_connect}, {SYS_dup3}, {SYS_epoll_create1}, {SYS_epoll_ctl}, {SYS_epoll_pwait},
    {SYS_eventfd2}, {SYS_exit}, {SYS_exit_group}, {SYS_fallocate}, {SYS_fchmod}, {SYS_fcntl},
    {SYS_fstat}, {SYS_getegid}, {SYS_getgid}, {SYS_pwrite64}, {SYS_fstatfs}, {SYS_ftruncate}, {SYS_futex}, {SYS_getdents64}, {SYS_geteuid},
    {SYS_getpeername}, {SYS_getpid}, {SYS_getppid}, {SYS_getrandom}, {SYS_getrusage}, {SYS_getsockname},
    {SYS_getsockopt}, {SYS_gettid}, {SYS_getuid}, {SYS_kill}, {SYS_listen}, {SYS_lseek}, {SYS_madvise},
    {SYS_memfd_create}, {SYS_munmap}, {SYS_newfstatat}, {SYS_openat}, {SYS_pipe2}, {SYS_ppoll},
    {SYS_pread64}, {SYS_prlimit64}, {SYS_read}, {SYS_recvfrom}, {SYS_recvmsg}, {SYS_rt_sigaction},
    {SYS_rt_sigprocmask}, {SYS_rt_sigreturn}, {SYS_rt_tgsigqueueinfo}, {SYS_sched_getaffinity}, {SYS_sched_yield},
    {SYS_sendmsg}, {SYS_sendto}, {SYS_set_robust_list}, {SYS_setsid}, {SYS_setsockopt},
    {SYS_shutdown}, {SYS_socketpair}, {SYS_splice}, {SYS_tgkill}, {SYS_timerfd_create},
    {SYS_timerfd_settime}, {SYS_wait4}, {SYS_waitid}, {SYS_write},
#if defined(__x86_64__)
    {SYS_access}, {SYS_epoll_wait}, {SYS_poll}, {SYS_readlink}, {SYS_unlink},
#else
    {SYS_faccessat}, {SYS_readlinkat}, {SYS_unlinkat},
#endif
      // clang-format on
      {SYS_clone, argument(0, 0)}, {SYS_clone, argument(0, kForkFlags)},
      {SYS_clone, argument(0, kThreadFlags)}, {SYS_clone3, {}, kMayFail},
      {SYS_close_range, {}, kMayFail}, {SYS_ioctl, argument(1, RDMA_VERBS_IOCTL)},
      {SYS_ioctl, argument(1, SIOCINQ)}, {SYS_ioctl, argument(1, SIOCOUTQ)},
      {SYS_mmap, argument(2, PROT_NONE)}, {SYS_mmap, argument(2, PROT_READ | PROT_WRITE)},
      {SYS_mmap, argument(2, PROT_READ | PROT_EXEC), kMayFail},
      {SYS_mprotect, argument(2, PROT_READ)}, {SYS_mprotect, argument(2, PROT_READ | PROT_WRITE)},
      {SYS_fgetxattr, {}, kMayFail}, {SYS_mremap, {}, kMayFail}, {SYS_munlock, {}, kMayFail},
      {SYS_pidfd_open, {}, kMayFail}, {SYS_sysinfo, {}, kMayFail}, {SYS_capget, {}, kMayFail},
      {SYS_timer_create, {}, kMayFail}, {SYS_timer_settime, {}, kMayFail},
      {SYS_timer_delete, {}, kMayFail}, {SYS_fchmodat, {}, kMayFail},
      {SYS_prctl, argument(0, PR_SET_NAME), kMayFail}, {SYS_rseq},
      {SYS_socket, argument(0, AF_INET)}, {SYS_socket, argument(0, AF_NETLINK), kMayFail},
      {SYS_socket, argument(0, AF_UNIX), kMayFail},
});

}  // namespace

std::span<const SystemCall> system_calls() {
  return kSystemCalls;
}

}  // namespace ibwsd

#include "provider/support/guarded_copy.hpp"

#include <array>

#if defined(IBWSD_HAS_SHORT_COPY)
// It leaves the stack alone, so the handler can send a fault anywhere in it to the last two lines.
asm(R"(
  .pushsection .text
  .globl ibwsd_short_copy, ibwsd_short_copy_failed
  .hidden ibwsd_short_copy, ibwsd_short_copy_failed
  .type ibwsd_short_copy, @function
  .balign 64
ibwsd_short_copy:
  .cfi_startproc
  endbr64
  mov $1, %eax
  cmp $16, %rdx
  jb 2f
  xor %ecx, %ecx
  sub $16, %rdx
1:movups (%rsi,%rcx), %xmm0
  movups %xmm0, (%rdi,%rcx)
  add $16, %rcx
  cmp %rdx, %rcx
  jb 1b
  movups (%rsi,%rdx), %xmm0
  movups %xmm0, (%rdi,%rdx)
  ret
2:cmp $8, %edx
  jb 3f
  mov (%rsi), %rcx
  mov -8(%rsi,%rdx), %rsi
  mov %rcx, (%rdi)
  mov %rsi, -8(%rdi,%rdx)
  ret
3:cmp $4, %edx
  jb 5f
  mov (%rsi), %ecx
  mov -4(%rsi,%rdx), %esi
  mov %ecx, (%rdi)
  mov %esi, -4(%rdi,%rdx)
  ret
4:movzbl (%rsi,%rdx), %ecx
  mov %cl, (%rdi,%rdx)
5:sub $1, %rdx
  jae 4b
  ret
ibwsd_short_copy_failed:
  xor %eax, %eax
  ret
  .cfi_endproc
  .size ibwsd_short_copy, . - ibwsd_short_copy
  .popsection
)");

extern "C" bool ibwsd_short_copy_failed() noexcept;
#endif

namespace ibwsd {

struct FaultRecovery {
  std::array<void*, 5> registers;  // As __builtin_setjmp wants them.
};

namespace {

constexpr uintptr_t kSmallestPage = 4096;

[[noreturn, gnu::noinline]] void abandon_access() {
  __builtin_longjmp(this_thread.fault_recovery->registers.data(), 1);
}

template <typename Touch>
bool touch_pages(const void* start, size_t size, Touch touch) {
  const auto first = reinterpret_cast<uintptr_t>(start);
  if (first + size < first) {
    return false;
  }
  for (uintptr_t at = first; at < first + size; at = (at | (kSmallestPage - 1)) + 1) {
    if (!touch(reinterpret_cast<std::byte*>(at))) {
      return false;
    }
  }
  return true;
}

}  // namespace

[[gnu::weak]] void catch_faults() noexcept {
  this_thread.catches_faults = true;
}

// The handler returns, and does not jump out, so that the kernel restores the signal mask.
bool recover_from_fault(ucontext_t& context) noexcept {
#if defined(__x86_64__)
  greg_t& next = context.uc_mcontext.gregs[REG_RIP];
#if defined(IBWSD_HAS_SHORT_COPY)
  const auto failed = reinterpret_cast<greg_t>(&ibwsd_short_copy_failed);
  if (next >= reinterpret_cast<greg_t>(&ibwsd_short_copy) && next < failed) {
    next = failed;
    return true;
  }
#endif
  if (this_thread.fault_recovery != nullptr) {
    next = reinterpret_cast<greg_t>(&abandon_access);
    greg_t& stack = context.uc_mcontext.gregs[REG_RSP];
    stack = (stack & -16) - 8;  // As it is after a call.
  }
#elif defined(__aarch64__)
  if (this_thread.fault_recovery != nullptr) {
    context.uc_mcontext.pc = reinterpret_cast<uintptr_t>(&abandon_access);
  }
#else
#error "recovery from a fault has not been written for this processor"
#endif
  return this_thread.fault_recovery != nullptr;
}

[[gnu::noinline]] bool call_guarded(void (*function)(void*), void* argument) noexcept {
  FaultRecovery recovery;
  if (__builtin_setjmp(recovery.registers.data()) != 0) {
    this_thread.fault_recovery = nullptr;
    return false;
  }
  this_thread.fault_recovery = &recovery;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  function(argument);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  this_thread.fault_recovery = nullptr;
  return true;
}

bool is_readable(const void* start, size_t size) {
  return touch_pages(start, size, [](std::byte* byte) { return guarded_load(byte).has_value(); });
}

bool is_writable(void* start, size_t size) {
  return touch_pages(start, size, [](std::byte* byte) {
    const std::optional<std::byte> value = guarded_load(byte);
    return value && guarded_store(byte, *value);
  });
}

}  // namespace ibwsd

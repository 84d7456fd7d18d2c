#include "provider/support/own_stack.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdint>
#include <utility>

#if __has_include(<valgrind/valgrind.h>)
#include <valgrind/valgrind.h>
#else
#define VALGRIND_STACK_REGISTER(bottom, top) 0
#define VALGRIND_STACK_DEREGISTER(id)
#endif

// The frame pointer holds the caller's stack pointer, and the unwinder is told so.
#if defined(__x86_64__)
#define IBWSD_SWITCH_AND_CALL                                                           \
  "endbr64; push %rbp; .cfi_def_cfa_offset 16; .cfi_offset %rbp, -16; mov %rsp, %rbp; " \
  ".cfi_def_cfa_register %rbp; mov %rdx, %rsp; call *%rsi; mov %rbp, %rsp; pop %rbp; "  \
  ".cfi_def_cfa %rsp, 8; ret"
#elif defined(__aarch64__)
#define IBWSD_SWITCH_AND_CALL                                                                   \
  "hint 34; stp x29, x30, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset 29, -16; "            \
  ".cfi_offset 30, -8; mov x29, sp; .cfi_def_cfa_register 29; mov sp, x2; blr x1; "             \
  "mov sp, x29; ldp x29, x30, [sp], 16; .cfi_def_cfa 31, 0; .cfi_restore 29; .cfi_restore 30; " \
  "ret"
#else
#error "the switch of stacks has not been written for this processor"
#endif
asm(".pushsection .text.ibwsd_call_on_stack, \"ax\"; .balign 16; .globl ibwsd_call_on_stack; "
    ".hidden ibwsd_call_on_stack; "
    ".type ibwsd_call_on_stack, %function; ibwsd_call_on_stack: "
    ".cfi_startproc; " IBWSD_SWITCH_AND_CALL
    "; .cfi_endproc; .size ibwsd_call_on_stack, . - ibwsd_call_on_stack; .popsection");

namespace ibwsd {
namespace {

constinit pthread_key_t stack_key{};

struct Stacks {
  std::byte* own = nullptr;
  unsigned valgrind_id = 0;
  stack_t alternate{};
  bool needs_none = false;
};

[[gnu::tls_model("initial-exec")]] constinit thread_local Stacks stacks;

void free_own_stack(void* /*unused*/) {
  VALGRIND_STACK_DEREGISTER(stacks.valgrind_id);
  this_thread.own_stack = nullptr;
  munmap(std::exchange(stacks.own, nullptr), kOwnStackSize);
}

void make_own_stack() {
  static constinit pthread_once_t once = PTHREAD_ONCE_INIT;
  static constinit bool has_key = false;
  pthread_once(&once, [] { has_key = pthread_key_create(&stack_key, free_own_stack) == 0; });
  void* const pages = has_key ? mmap(nullptr, kOwnStackSize, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0)
                              : MAP_FAILED;
  if (pages != MAP_FAILED) {
    stacks.own = static_cast<std::byte*>(pages);
    // It would otherwise take the switch for a very large frame, and all memory between for dead.
    stacks.valgrind_id = VALGRIND_STACK_REGISTER(pages, stacks.own + kOwnStackSize);
    pthread_setspecific(stack_key, pages);
  }
}

bool runs_on(const stack_t& stack) {
  return reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) -
             reinterpret_cast<uintptr_t>(stack.ss_sp) <
         stack.ss_size;
}

}  // namespace

std::byte* find_own_stack() {
  if (stacks.needs_none || runs_on(stacks.alternate)) {
    return nullptr;
  }
  if (stacks.own == nullptr) {
    make_own_stack();
  }
  return this_thread.own_stack = stacks.own;
}

void stay_on_this_stack() {
  stacks.needs_none = true;
}

void note_alternate_stack(const stack_t& alternate) {
  if (runs_on(alternate)) {
    stacks.alternate = alternate;
    this_thread.own_stack = nullptr;
  }
}

}  // namespace ibwsd

#pragma once

// The loader takes its caller from its return address, and from that the meaning of RTLD_NEXT, of
// $ORIGIN and of the search path. So a function in front of it must jump to it and leave no frame.
//
// This defines `name`, of up to three arguments. It calls `choose` with those and with its own
// return address, and then jumps to the function that `choose` gives.
#define IBWSD_TAIL_CALL(name, choose)                                                        \
  asm(".pushsection .text; .balign 16; .globl " #name "; .type " #name ", %function; " #name \
      ": " IBWSD_JUMP_TO_RESULT_OF(#choose) "; .size " #name ", . - " #name "; .popsection")

#if defined(__x86_64__)
#define IBWSD_JUMP_TO_RESULT_OF(choose)                                      \
  "endbr64; mov (%rsp), %rcx; push %rdi; push %rsi; push %rdx; call " choose \
  "; pop %rdx; "                                                             \
  "pop %rsi; pop %rdi; jmp *%rax"
#elif defined(__aarch64__)
#define IBWSD_JUMP_TO_RESULT_OF(choose)                                             \
  "hint 34; stp x0, x1, [sp, -32]!; stp x2, x30, [sp, 16]; mov x3, x30; bl " choose \
  "; mov x16, x0; ldp x2, x30, [sp, 16]; ldp x0, x1, [sp], 32; br x16"
#else
#error "the tail call has not been written for this processor"
#endif

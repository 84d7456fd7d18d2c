#include "provider/support/checked_system_call.hpp"

#include <dlfcn.h>

#include <cstddef>

namespace ibwsd {
namespace {

// The start of the kernel's struct rseq.
struct RseqArea {
  uint32_t cpu_id_start;
  int32_t cpu_id;  // Negative unless the area is registered.
  uint64_t critical_section;
};

constinit std::atomic<const ptrdiff_t*> offset_from_thread_pointer = nullptr;

}  // namespace

// Linking to the symbol would make the library need glibc 2.35.
void find_rseq_areas() {
  if (offset_from_thread_pointer == nullptr) {
    const auto* const size = static_cast<const unsigned*>(dlsym(RTLD_DEFAULT, "__rseq_size"));
    offset_from_thread_pointer =
        size != nullptr && *size > 0
            ? static_cast<const ptrdiff_t*>(dlsym(RTLD_DEFAULT, "__rseq_offset"))
            : nullptr;
  }
}

void* rseq_area() {
  const ptrdiff_t* const offset = offset_from_thread_pointer;
  if (offset == nullptr) {
    return nullptr;
  }
  void* const area = static_cast<std::byte*>(__builtin_thread_pointer()) + *offset;
  return static_cast<volatile RseqArea*>(area)->cpu_id >= 0 ? area : nullptr;
}

// The section runs from label 1 to label 2, and the kernel resumes a thread that was interrupted
// within it at label 3, behind glibc's signature. The call is its last instruction, so a thread
// that is in the kernel has left it.
#define IBWSD_CRITICAL_SECTION          \
  ".pushsection .data.rel.ro, \"aw\"\n" \
  ".balign 32\n"                        \
  "0: .long 0, 0\n"                     \
  ".quad 1f, 2f - 1f, 3f\n"             \
  ".popsection\n"

[[gnu::noinline]] std::optional<long> checked_system_call(void* area, const WordCheck& check,
                                                          long number,
                                                          const std::array<long, 6>& arguments) {
  RseqArea unregistered{};
  uint64_t* const section =
      &(area != nullptr ? static_cast<RseqArea*>(area) : &unregistered)->critical_section;
  const WordCheck copy = check;
  const std::array<long, 6> values = arguments;
  int was_made = 0;
#if defined(__x86_64__)
  long result = number;
  register long fourth asm("r10") = values[3];
  register long fifth asm("r8") = values[4];
  register long sixth asm("r9") = values[5];
  asm volatile(IBWSD_CRITICAL_SECTION
               "lea 0b(%%rip), %%rcx\n"
               "mov %%rcx, (%[section])\n"
               "1: mov (%[word]), %%ecx\n"
               "and %[mask], %%ecx\n"
               "cmp %[value], %%ecx\n"
               "jne 3f\n"
               "syscall\n"
               "2: movl $1, %[was_made]\n"
               "jmp 3f\n"
               ".byte 0x0f, 0xb9, 0x3d\n"
               ".long 0x53053053\n"
               "3:\n"
               : "+a"(result), [was_made] "+rm"(was_made)
               : "D"(values[0]), "S"(values[1]), "d"(values[2]), "r"(fourth), "r"(fifth),
                 "r"(sixth), [section] "r"(section), [word] "r"(copy.word), [mask] "rm"(copy.mask),
                 [value] "rm"(copy.value)
               : "rcx", "r11", "cc", "memory");
#elif defined(__aarch64__)
  register long result asm("x0") = values[0];
  register long second asm("x1") = values[1];
  register long third asm("x2") = values[2];
  register long fourth asm("x3") = values[3];
  register long fifth asm("x4") = values[4];
  register long sixth asm("x5") = values[5];
  register long call asm("x8") = number;
  asm volatile(IBWSD_CRITICAL_SECTION
               "adrp x9, 0b\n"
               "add x9, x9, :lo12:0b\n"
               "str x9, [%[section]]\n"
               "1: ldar w9, [%[word]]\n"
               "and w9, w9, %w[mask]\n"
               "cmp w9, %w[value]\n"
               "b.ne 3f\n"
               "svc 0\n"
               "2: mov %w[was_made], 1\n"
               "b 3f\n"
               ".inst 0xd428bc00\n"
               "3:\n"
               : "+r"(result), [was_made] "+&r"(was_made)
               : "r"(second), "r"(third), "r"(fourth), "r"(fifth), "r"(sixth),
                 "r"(call), [section] "r"(section), [word] "r"(copy.word), [mask] "r"(copy.mask),
                 [value] "r"(copy.value)
               : "x9", "cc", "memory");
#endif
  return was_made != 0 ? std::optional(long{result}) : std::nullopt;
}

}  // namespace ibwsd

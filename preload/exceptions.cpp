// The memory of the library's exceptions. libstdc++ would take it from malloc, which a signal
// handler may have interrupted, and would set a reserve aside in every process.
#include "preload/exceptions.hpp"

#include <cxxabi.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>

namespace ibwsd {
namespace {

struct alignas(std::max_align_t) ExceptionSlot {
  // libstdc++ keeps its record of 128 bytes just before the object, and expects it zeroed.
  std::array<std::byte, 192> record;
  std::array<std::byte, 48> object;
  std::atomic<bool> in_use;
};

constinit std::array<ExceptionSlot, 128> exception_slots{};

ExceptionSlot* slot_of(const void* address) {
  const size_t index =
      (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(exception_slots.data())) /
      sizeof(ExceptionSlot);
  return index < exception_slots.size() ? &exception_slots[index] : nullptr;
}

ExceptionSlot& take_slot() {
  // Each slot is free again as soon as its thread has caught the exception.
  for (;; sched_yield()) {
    for (ExceptionSlot& slot : exception_slots) {
      if (!slot.in_use.exchange(true)) {
        slot.record = {};
        return slot;
      }
    }
  }
}

}  // namespace

bool is_own_exception(const _Unwind_Exception* exception) {
  return slot_of(exception) != nullptr;
}

}  // namespace ibwsd

extern "C" {

void* __cxxabiv1::__cxa_allocate_exception(size_t size) noexcept {
  if (size > sizeof ibwsd::ExceptionSlot::object) {
    std::terminate();
  }
  return ibwsd::take_slot().object.data();
}

void __cxxabiv1::__cxa_free_exception(void* object) noexcept {
  ibwsd::slot_of(object)->in_use = false;
}

}  // extern "C"

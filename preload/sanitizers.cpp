#include "preload/sanitizers.hpp"

#include "preload/real.hpp"

// Null in a program without LeakSanitizer.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void __lsan_register_root_region(const void*, size_t);
[[gnu::weak, gnu::visibility("default")]] void __lsan_unregister_root_region(const void*, size_t);
}

namespace ibwsd {

void show_to_leak_checker(const void* start, size_t size) {
  if (__lsan_register_root_region != nullptr) {
    __lsan_register_root_region(start, size);
  }
}

void hide_from_leak_checker(const void* start, size_t size) {
  if (__lsan_unregister_root_region != nullptr) {
    __lsan_unregister_root_region(start, size);
  }
}

}  // namespace ibwsd

// GCC's AddressSanitizer ends a program in which its runtime is not the first library, for fear
// that another has replaced malloc. This one has not, and its hooks call the runtime's.
IBWSD_HOOK [[gnu::no_sanitize_address]] const char* __asan_default_options() {
  return "verify_asan_link_order=0";
}

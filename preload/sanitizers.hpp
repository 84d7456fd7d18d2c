// What a program that is built with a sanitizer needs to run with the library in front.
#pragma once

#include <cstddef>

namespace ibwsd {

// LeakSanitizer does not search mappings for pointers. It would report as leaked what rdma-core has
// allocated for the library, whose only pointers are in the private heap.
void show_to_leak_checker(const void* start, size_t size);
void hide_from_leak_checker(const void* start, size_t size);

}  // namespace ibwsd

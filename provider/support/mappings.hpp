#pragma once

#include <cstdint>
#include <vector>

namespace ibwsd {

struct AddressRange {
  uintptr_t start = 0;
  uintptr_t end = 0;
};

// All that this process has mapped. Empty if /proc cannot be read.
std::vector<AddressRange> list_mappings();
// If nothing is mapped in the range, keeps later mappings out of it. That takes no memory.
void reserve_if_free(const AddressRange& range);

}  // namespace ibwsd

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "examples/support/errors.hpp"

namespace example {

// Each byte depends on its offset in the stream and the pattern never repeats, so bytes that are
// lost, doubled or out of order are noticed like damaged ones.
void fill_pattern(std::span<std::byte> bytes, uint64_t offset);
Status check_pattern(std::span<const std::byte> bytes, uint64_t offset);

}  // namespace example

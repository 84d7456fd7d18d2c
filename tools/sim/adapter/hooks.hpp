#pragma once

#include <array>
#include <optional>

// Each file of hooks also serves its calls when they come through syscall().
namespace ibwsd::sim {

using SyscallWords = std::array<long, 6>;

// These give nothing for a call that is not theirs.
std::optional<long> closing_syscall(long number, const SyscallWords& words);
std::optional<long> process_syscall(long number, const SyscallWords& words);

long pass_syscall(long number, const SyscallWords& words);

}  // namespace ibwsd::sim

#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace ibwsd {

// A system call that the library may make, or that libc or rdma-core may make for it.
struct SystemCall {
  struct Argument {
    unsigned index;
    uint64_t value;
  };
  enum class Need : uint8_t { kMustWork, kMayFail };

  int number;
  // Filters often look at one argument. Where the library passes only a few values, each is listed.
  std::optional<Argument> argument;
  Need need = Need::kMustWork;
};

// docs/install.md has the same list for users.
std::span<const SystemCall> system_calls();

}  // namespace ibwsd

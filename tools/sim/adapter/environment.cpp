#include "tools/sim/adapter/environment.hpp"

#include <array>
#include <atomic>
#include <cstdlib>

#include "tools/sim/common/protocol.hpp"
#include "tools/sim/common/topology.hpp"

namespace ibwsd::sim {
namespace {

enum class Memory { kEmpty, kFilling, kFull };

constinit std::atomic<Memory> memory{Memory::kEmpty};
constinit std::array<char, 160> remembered_address{};
constinit std::optional<uint8_t> remembered_host;

std::optional<uint8_t> host_named(const char* name) {
  return name == nullptr || *name == '\0' ? 0 : parse_host(name);
}

}  // namespace

void remember_environment() {
  Memory expected = Memory::kEmpty;
  if (memory.load(std::memory_order_relaxed) != expected) return;
  const char* address = std::getenv(kFabricVariable);
  if (address == nullptr || !memory.compare_exchange_strong(expected, Memory::kFilling)) return;
  std::string_view(address).copy(remembered_address.data(), remembered_address.size() - 1);
  remembered_host = host_named(std::getenv(kHostVariable));
  memory = Memory::kFull;
}

std::string_view fabric_address() {
  remember_environment();
  if (const char* address = std::getenv(kFabricVariable)) return address;
  return memory == Memory::kFull ? remembered_address.data() : "";
}

std::optional<uint8_t> current_host() {
  const bool wiped = std::getenv(kFabricVariable) == nullptr && memory == Memory::kFull;
  return wiped ? remembered_host : host_named(std::getenv(kHostVariable));
}

bool destroys_on_dead_devices() {
  static const bool allowed = [] {
    const char* value = std::getenv("RDMAV_ALLOW_DISASSOC_DESTROY");
    return value != nullptr && std::string_view(value) != "0";
  }();
  return allowed;
}

bool asks_for_fork_safety() {
  return std::getenv("RDMAV_FORK_SAFE") != nullptr || std::getenv("IBV_FORK_SAFE") != nullptr;
}

}  // namespace ibwsd::sim

#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "provider/support/unique_fd.hpp"

namespace ibwsd {

// Does in a process what the child of its vfork cannot. The child has the library's memory but
// descriptors of its own, so it must not work on a socket. Only inside the library.
class VforkParent {
 public:
  // Call before vfork. False if the parent could not be asked.
  static bool prepare();

  // Gives descriptors to the child. They need stay open only during the call.
  using Send = std::function<void(std::span<const int>)>;
  // For the child: runs `task` on a new thread of the parent. Empty if that has failed.
  static std::optional<std::vector<UniqueFd>> ask(const std::function<void(const Send&)>& task);

  static void forget_after_fork();
};

}  // namespace ibwsd

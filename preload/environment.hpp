#pragma once

#include <alloca.h>

#include <algorithm>

namespace ibwsd {

// Runs `start` with `environment`, and with `variable` ahead of that unless it is empty. The copy
// is on the stack, as it may follow vfork.
template <typename Start>
auto with_variable(const char* variable, char* const* environment, Start start) {
  if (*variable == 0 || environment == nullptr) {
    return start(environment);
  }
  size_t count = 0;
  while (environment[count] != nullptr) {
    ++count;
  }
  auto** longer = static_cast<char**>(alloca((count + 2) * sizeof(char*)));
  longer[0] = const_cast<char*>(variable);
  std::copy_n(environment, count + 1, longer + 1);
  return start(longer);
}

}  // namespace ibwsd

#pragma once

#include <utility>

namespace ibwsd {

// Runs an action at the end of a scope, even if the thread is cancelled within it.
template <typename Action>
class Finally {
 public:
  explicit Finally(Action action) : action_(std::move(action)) {}
  Finally(const Finally&) = delete;
  ~Finally() { action_(); }

 private:
  Action action_;
};

}  // namespace ibwsd

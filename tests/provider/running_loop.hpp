#pragma once

#include <gtest/gtest.h>

#include "provider/runtime/event_loop.hpp"

namespace ibwsd {

// Its thread never ends, so all tests share one.
inline EventLoop& loop() {
  static EventLoop* const running = [] {
    auto* made = new EventLoop;
    EXPECT_TRUE(made->open() && made->start());
    return made;
  }();
  return *running;
}

}  // namespace ibwsd

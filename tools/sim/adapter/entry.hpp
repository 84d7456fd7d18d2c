#pragma once

#include <cerrno>
#include <memory>
#include <new>

#include "tools/sim/adapter/process.hpp"

// What the exported functions share: the lock, the fork check and the error conventions.

#define IBWSD_SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace ibwsd::sim {

inline int with_errno(int error) {
  if (error != 0) errno = error;
  return error;
}

// Runs `action`, which returns an errno value or zero, under the lock of the object's process.
template <typename Action>
int locked(Process& process, Action action) {
  if (process.inherited()) return with_errno(EACCES);
  try {
    const std::lock_guard lock(process.mutex());
    return with_errno(action());
  } catch (const std::bad_alloc&) {
    return with_errno(ENOMEM);
  }
}

inline Process* current_process() {
  try {
    return Process::current();
  } catch (const std::bad_alloc&) {
    errno = ENOMEM;
    return nullptr;
  }
}

// Makes an object of this process and calls `open` on it. Null, with errno set, on failure.
template <typename Object, typename Open, typename... Arguments>
Object* create(Open open, Arguments&&... arguments) {
  Process* process = current_process();
  if (process == nullptr) return nullptr;
  Object* created = nullptr;
  locked(*process, [&] {
    if (const int error = process->start_adapter_thread(); error != 0) return error;
    auto object = std::make_unique<Object>(*process, std::forward<Arguments>(arguments)...);
    const int error = open(*object);
    if (error == 0) created = object.release();
    return error;
  });
  return created;
}

template <typename Object>
int destroy(Object& object) {
  return locked(object.process(), [&] {
    delete &object;
    return 0;
  });
}

// The calls that programs make through ibv_context::ops.
void install_data_path(ibv_context_ops& operations);

}  // namespace ibwsd::sim

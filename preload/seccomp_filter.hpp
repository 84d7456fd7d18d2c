#pragma once

#include <linux/filter.h>

#include <span>

#include "preload/system_calls.hpp"

namespace ibwsd {

// Whether a seccomp filter lets the call through, whatever those of its arguments are that the
// library cannot foretell. For a call that may fail, an error is as good. Any filter may be given.
bool filter_allows(std::span<const sock_filter> filter, const SystemCall& call);

}  // namespace ibwsd

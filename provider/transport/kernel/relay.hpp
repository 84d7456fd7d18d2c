#pragma once

#include "provider/stream/stream.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/result.hpp"
#include "provider/transport/kernel/kernel_anchor.hpp"

namespace ibwsd {

// The last resort for a stream that must leave this process, has no link any more, and still holds
// bytes that cannot be put into the kernel's socket `anchor`. A detached process takes a copy of
// it and runs it to its end; the caller drops its own.
//
// With `for_program`, the result is one end of a local connection whose other end the relay
// serves. Without, the relay only delivers what the program has already written. It ends when the
// program has closed and all is delivered, and SIGTERM ends it at once, with a reset for both.
Result<PrivateFd> start_relay(Stream& stream, KernelAnchor& anchor, bool for_program);

}  // namespace ibwsd

#pragma once

#include <unwind.h>

namespace ibwsd {

// Whether the library threw it. Any other is the program's, or a thread's cancellation.
bool is_own_exception(const _Unwind_Exception* exception);

}  // namespace ibwsd

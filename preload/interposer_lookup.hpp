#pragma once

namespace ibwsd {

// For the names "dlsym" and "dlvsym", a replacement that answers as if libc's symbols had not been
// redirected. Null for any other name.
const void* lookup_for_interposers(const char* name);

}  // namespace ibwsd

// dlopen and dlmopen. Only they give a program libc's handle or a library with RTLD_DEEPBIND, so a
// process that calls neither needs no redirects.
#include "preload/entry.hpp"
#include "preload/libc_redirects.hpp"
#include "preload/tail_call.hpp"
#include "provider/support/once.hpp"

IBWSD_NEXT(dlmopen)
IBWSD_NEXT(dlopen)

namespace ibwsd {
namespace {

void before_loading() {
  if (!this_thread.inside) {
    enter(run_once<LibcRedirects::install>);
  }
}

}  // namespace

extern "C" [[gnu::used]] void* ibwsd_choose_dlopen() {
  before_loading();
  return reinterpret_cast<void*>(real::dlopen.get());
}

extern "C" [[gnu::used]] void* ibwsd_choose_dlmopen() {
  before_loading();
  return reinterpret_cast<void*>(real::dlmopen.get());
}

}  // namespace ibwsd

IBWSD_TAIL_CALL(dlopen, ibwsd_choose_dlopen);
IBWSD_TAIL_CALL(dlmopen, ibwsd_choose_dlmopen);

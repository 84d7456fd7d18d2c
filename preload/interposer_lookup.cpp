#include "preload/interposer_lookup.hpp"

#include <dlfcn.h>

#include <cstring>

#include "preload/libc_redirects.hpp"
#include "preload/tail_call.hpp"

extern "C" {
[[gnu::visibility("hidden")]] void* ibwsd_dlsym(void* handle, const char* name);
[[gnu::visibility("hidden")]] void* ibwsd_dlvsym(void* handle, const char* name,
                                                 const char* version);
}

namespace ibwsd {
namespace {

using Kind = LibcRedirects::Redirect::Kind;

// The loader is asked in any case, so that dlerror() says what it should.
void* original_dlvsym(void* handle, const char* name, const char* version) {
  void* const found = version != nullptr ? dlvsym(handle, name, version) : dlsym(handle, name);
  const auto& redirect = *LibcRedirects::installed()->find(name, version);
  const bool is_redirected = handle == RTLD_NEXT || found == reinterpret_cast<void*>(redirect.hook);
  return is_redirected ? reinterpret_cast<void*>(redirect.original) : found;
}

void* original_dlsym(void* handle, const char* name) {
  return original_dlvsym(handle, name, nullptr);
}

bool may_meet_redirect(void* handle, const char* name, const char* version, const void* caller) {
  const LibcRedirects& redirects = *LibcRedirects::installed();
  const auto* redirect = redirects.find(name, version);
  if (redirect == nullptr) {
    return false;
  }
  if (handle == RTLD_NEXT) {
    return redirects.libc_is_next(caller, name, version);
  }
  // A search of the whole program finds an exported hook without any redirect.
  const bool global = handle == RTLD_DEFAULT || handle == _r_debug.r_map;
  return !global || redirect->kind == Kind::kAlias || version != nullptr;
}

}  // namespace

extern "C" [[gnu::used]] void* ibwsd_choose_dlsym(void* handle, const char* name, void* /*unused*/,
                                                  const void* caller) {
  return may_meet_redirect(handle, name, nullptr, caller) ? reinterpret_cast<void*>(&original_dlsym)
                                                          : reinterpret_cast<void*>(&dlsym);
}

extern "C" [[gnu::used]] void* ibwsd_choose_dlvsym(void* handle, const char* name,
                                                   const char* version, const void* caller) {
  return may_meet_redirect(handle, name, version, caller)
             ? reinterpret_cast<void*>(&original_dlvsym)
             : reinterpret_cast<void*>(&dlvsym);
}

const void* lookup_for_interposers(const char* name) {
  if (std::strcmp(name, "dlsym") == 0) {
    return reinterpret_cast<void*>(&ibwsd_dlsym);
  }
  return std::strcmp(name, "dlvsym") == 0 ? reinterpret_cast<void*>(&ibwsd_dlvsym) : nullptr;
}

}  // namespace ibwsd

IBWSD_TAIL_CALL(ibwsd_dlsym, ibwsd_choose_dlsym);
IBWSD_TAIL_CALL(ibwsd_dlvsym, ibwsd_choose_dlvsym);
asm(".hidden ibwsd_dlsym, ibwsd_dlvsym");

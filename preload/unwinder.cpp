// The library's unwinder is linked in, since loading libgcc_s would slow every program's start. It
// unwinds only the library's own exceptions. A cancellation, or an exception from a signal handler,
// reaches the library's frames with the context of another unwinder, whose layout is private. So
// the linker's --wrap brings the personality routines' calls here, and they go to that unwinder.
#include <unwind.h>

#include <type_traits>

#include "preload/exceptions.hpp"
#include "preload/loaded_object.hpp"

namespace ibwsd {
namespace {

// An address in the code of the last other unwinder that came to a frame of the library's.
[[gnu::tls_model("initial-exec")]] constinit thread_local const void* other_unwinder = nullptr;

// An unwinder that exports nothing is a program's static copy of GCC's, and so is like ours.
template <typename Function>
Function* unwinders_function(const char* name, Function* own) {
  if (other_unwinder == nullptr) {
    return own;
  }
  const std::optional<LoadedObject> unwinder = LoadedObject::containing(other_unwinder);
  if (const LoadedObject::Symbol* symbol = unwinder ? unwinder->find(name) : nullptr) {
    return reinterpret_cast<Function*>(unwinder->address_of(*symbol));
  }
  // Before GCC 13, ours learns the sizes of the registers only when it first walks a stack.
  _Unwind_Backtrace([](_Unwind_Context*, void*) { return _URC_NORMAL_STOP; }, nullptr);
  return own;
}

// A destructor that another unwinder has started may itself run out of memory.
template <typename Routine>
_Unwind_Reason_Code call_for(const void* unwinder, _Unwind_Exception* exception, Routine routine) {
  const bool is_own = is_own_exception(exception);
  const void* const other = is_own ? other_unwinder : unwinder;
  other_unwinder = is_own ? nullptr : other;
  const _Unwind_Reason_Code result = routine();
  other_unwinder = other;
  return result;
}

}  // namespace

#define IBWSD_PERSONALITY(name)                                                                 \
  std::remove_pointer_t<_Unwind_Personality_Fn> __real_##name;                                  \
  _Unwind_Reason_Code __wrap_##name(int version, _Unwind_Action actions,                        \
                                    _Unwind_Exception_Class kind, _Unwind_Exception* exception, \
                                    _Unwind_Context* context) {                                 \
    return call_for(__builtin_return_address(0), exception,                                     \
                    [&] { return __real_##name(version, actions, kind, exception, context); }); \
  }

#define IBWSD_FROM_UNWINDER(name, parameters, arguments)             \
  decltype(name) __real_##name;                                      \
  auto __wrap_##name parameters->decltype(__real_##name arguments) { \
    return unwinders_function(#name, __real_##name) arguments;       \
  }

extern "C" {

IBWSD_FROM_UNWINDER(_Unwind_GetDataRelBase, (_Unwind_Context * context), (context))
IBWSD_FROM_UNWINDER(_Unwind_GetIPInfo, (_Unwind_Context * context, int* exact), (context, exact))
IBWSD_FROM_UNWINDER(_Unwind_GetLanguageSpecificData, (_Unwind_Context * context), (context))
IBWSD_FROM_UNWINDER(_Unwind_GetRegionStart, (_Unwind_Context * context), (context))
IBWSD_FROM_UNWINDER(_Unwind_GetTextRelBase, (_Unwind_Context * context), (context))
IBWSD_FROM_UNWINDER(_Unwind_SetIP, (_Unwind_Context * context, _Unwind_Ptr to), (context, to))
IBWSD_FROM_UNWINDER(_Unwind_SetGR, (_Unwind_Context * context, int index, _Unwind_Word value),
                    (context, index, value))

decltype(_Unwind_Resume) __real__Unwind_Resume;
void __wrap__Unwind_Resume(_Unwind_Exception* exception) {
  if (is_own_exception(exception)) {
    __real__Unwind_Resume(exception);
  }
  unwinders_function("_Unwind_Resume", __real__Unwind_Resume)(exception);
}

// Link-time optimisation gives C's routine to the frames that only clean up.
IBWSD_PERSONALITY(__gcc_personality_v0)
IBWSD_PERSONALITY(__gxx_personality_v0)

}  // extern "C"

}  // namespace ibwsd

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

using Personality = std::remove_pointer_t<_Unwind_Personality_Fn>;

// An address in the code of the last other unwinder that came to a frame of the library's.
[[gnu::tls_model("initial-exec")]] constinit thread_local const void* other_unwinder = nullptr;

template <Personality* kRoutine>
_Unwind_Reason_Code note_unwinder(int version, _Unwind_Action actions, _Unwind_Exception_Class kind,
                                  _Unwind_Exception* exception, _Unwind_Context* context) {
  // A destructor that another unwinder has started may itself run out of memory.
  const bool is_own = is_own_exception(exception);
  const void* const other = is_own ? other_unwinder : __builtin_return_address(0);
  other_unwinder = is_own ? nullptr : other;
  const _Unwind_Reason_Code result = kRoutine(version, actions, kind, exception, context);
  other_unwinder = other;
  return result;
}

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

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define IBWSD_FROM_UNWINDER(name, parameters, arguments)             \
  decltype(name) __real_##name;                                      \
  auto __wrap_##name parameters->decltype(__real_##name arguments) { \
    return unwinders_function(#name, __real_##name) arguments;       \
  }
// NOLINTEND(bugprone-macro-parentheses)

extern "C" {

// Each frame names its routine by one of these pointers, which the compiler defines weakly.
// Link-time optimisation gives C's routine to the frames that only clean up.
Personality __gcc_personality_v0, __gxx_personality_v0;
constinit Personality* c_routine asm("DW.ref.__gcc_personality_v0") =
    note_unwinder<__gcc_personality_v0>;
constinit Personality* cxx_routine asm("DW.ref.__gxx_personality_v0") =
    note_unwinder<__gxx_personality_v0>;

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

}  // extern "C"

}  // namespace ibwsd

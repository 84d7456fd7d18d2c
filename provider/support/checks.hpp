// What the compiler and the test builds check. None of it is in the shipped library.
#pragma once

// Clang's thread-safety analysis, which scripts/lint runs.
#if defined(__clang__)
#define IBWSD_ANALYSED(attribute) __attribute__((attribute))
#else
#define IBWSD_ANALYSED(attribute)
#endif
#define CAPABILITY IBWSD_ANALYSED(capability("mutex"))
#define SCOPED_CAPABILITY IBWSD_ANALYSED(scoped_lockable)
#define GUARDED_BY(mutex) IBWSD_ANALYSED(guarded_by(mutex))
#define REQUIRES(...) IBWSD_ANALYSED(requires_capability(__VA_ARGS__))
#define ACQUIRE(...) IBWSD_ANALYSED(acquire_capability(__VA_ARGS__))
#define TRY_ACQUIRE(...) IBWSD_ANALYSED(try_acquire_capability(__VA_ARGS__))
#define RELEASE(...) IBWSD_ANALYSED(release_capability(__VA_ARGS__))
#define ASSERT_CAPABILITY(...) IBWSD_ANALYSED(assert_capability(__VA_ARGS__))
#define NO_THREAD_SAFETY_ANALYSIS IBWSD_ANALYSED(no_thread_safety_analysis)

// A build with IBWSD_CHECKS aborts where an invariant is broken. Any other does not evaluate it.
#if defined(IBWSD_CHECKS)
#undef NDEBUG
#include <cassert>
#define IBWSD_ASSERT(...) assert((__VA_ARGS__))
#else
#define IBWSD_ASSERT(...) static_cast<void>(sizeof(!(__VA_ARGS__)))
#endif

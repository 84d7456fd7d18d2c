#pragma once

#include <string>
#include <string_view>

// A program that gets a sanitized library of ours preloaded needs the sanitizer's runtime too.
namespace ibwsd {

// Empty in a build without a sanitizer.
inline constexpr std::string_view kSanitizerRuntime = IBWSD_SANITIZER_RUNTIME;

// Adds the runtime to a value for LD_PRELOAD.
inline std::string with_sanitizer_runtime(const std::string& libraries) {
  if (kSanitizerRuntime.empty()) {
    return libraries;
  }
#ifdef __SANITIZE_THREAD__
  // In front, it would call our hooks before it can run instrumented code, and would ignore the
  // locks that they take within a blocking call.
  return libraries + ':' + std::string(kSanitizerRuntime);
#else
  // AddressSanitizer demands the first place.
  return std::string(kSanitizerRuntime) + ':' + libraries;
#endif
}

}  // namespace ibwsd

#pragma once

#include <unistd.h>

#include <filesystem>

#include "provider/support/result.hpp"

namespace ibwsd {

// It is found from this program's own path, so that a build or an installation can move.
inline Result<std::string> find_preload() {
  const std::string library =
      std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() / "lib" /
      IBWSD_PRELOAD_NAME;
  if (access(library.c_str(), R_OK) != 0) {
    const int error = errno;
    return system_error(("cannot read " + library).c_str(), error);
  }
  if (library.find_first_of(": ") != std::string::npos) {
    return make_error(EINVAL, "LD_PRELOAD cannot hold a space or a colon, as in " + library);
  }
  return library;
}

}  // namespace ibwsd

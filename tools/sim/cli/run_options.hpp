#pragma once

#include <variant>

#include "tools/sim/cli/commands.hpp"
#include "tools/sim/manager/settings.hpp"

namespace ibwsd::sim {

struct RunOptions {
  FabricSettings fabric;
  // Followed by a null pointer, as exec wants.
  Arguments command;
};

// Gives an exit status instead when it has printed help or an error.
std::variant<RunOptions, int> parse_run_options(Arguments arguments);

// The simulator's other files are found from its own, so a build or an installation can move.
std::filesystem::path library_directory();

}  // namespace ibwsd::sim

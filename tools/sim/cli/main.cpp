#include <array>
#include <exception>

#include "tools/sim/cli/commands.hpp"

namespace ibwsd::sim {
namespace {

constexpr const char* kUsage = R"(A simulated RDMA fabric of two hosts, a and b.

usage: ibwsd-sim run [OPTIONS] -- CMD [ARGS]   a private fabric for CMD and its children

From inside that fabric:
  ibwsd-sim port a|b 1|2 up|down               plug or pull a cable
  ibwsd-sim loss a|b 1|2 in|out|both|none      lose packets in the switch, with no port event
  ibwsd-sim device a|b 1|2 fatal|remove|add    reset, unplug or plug the port's device
  ibwsd-sim bond a|b 1|2 active                move the host's first address to that port
  ibwsd-sim limit a|b qps|memory N|none        cap a host's QPs or registered bytes
  ibwsd-sim rate MBITS|none                    set the line rate of every port
  ibwsd-sim sm restart                         give every port a new LID
  ibwsd-sim sa up|down                         down: path queries time out
  ibwsd-sim sa delay MS                        answer path queries late; 0 ends it
  ibwsd-sim cm drop|hold MESSAGE [COUNT]       lose or delay CM messages
  ibwsd-sim cm refuse req [COUNT]              have the receiver's kernel reject requests
  ibwsd-sim cm release MESSAGE                 end that, and deliver those held
  ibwsd-sim status                             ports, counters and QPs, as JSON

MESSAGE is req, rep, rtu, rej, dreq or drep. `ibwsd-sim run --help` lists the options.
IBWSD_SIM_HOST picks a process's host: a (127.0.0.1, ::1; the default) or b (127.0.0.2).
)";

struct Subcommand {
  std::string_view name;
  int (*run)(Arguments);
};

constexpr std::array<Subcommand, 11> kSubcommands{{{"run", run_command},
                                                   {"port", port_command},
                                                   {"loss", loss_command},
                                                   {"device", device_command},
                                                   {"bond", bond_command},
                                                   {"limit", limit_command},
                                                   {"rate", rate_command},
                                                   {"sm", sm_command},
                                                   {"sa", sa_command},
                                                   {"cm", cm_command},
                                                   {"status", status_command}}};

int dispatch(Arguments arguments) {
  if (arguments.empty()) {
    std::fputs(kUsage, stderr);
    return kUsageError;
  }
  const std::string name = arguments.front();
  if (name == "--help" || name == "-h" || name == "help") {
    std::fputs(kUsage, stdout);
    return 0;
  }
  if (name == "--version") {
    std::puts("ibwsd-sim " IBWSD_SIM_VERSION);
    return 0;
  }
  for (const Subcommand& subcommand : kSubcommands) {
    if (subcommand.name == name) return subcommand.run(arguments);
  }
  return complain(kUsageError, "no command '" + name + "'; see ibwsd-sim --help");
}

}  // namespace
}  // namespace ibwsd::sim

int main(int argc, char** argv) {
  try {
    return ibwsd::sim::dispatch({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    return ibwsd::sim::complain(ibwsd::sim::kFailure, error.what());
  }
}

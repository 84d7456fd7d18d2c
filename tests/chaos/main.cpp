// The load of scripts/chaos: a plain socket program that checks every byte that it receives.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "examples/support/command_line.hpp"
#include "examples/support/listener.hpp"
#include "provider/support/unique_fd.hpp"
#include "tests/chaos/worker.hpp"

namespace chaos {
namespace {

const pid_t first_process = getpid();

// It stays mapped until the process ends.
example::Result<Board*> map_board(const std::string& path) {
  const ibwsd::UniqueFd file(open(path.c_str(), O_RDWR));
  if (!file) return example::os_error("--board " + path);
  void* memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return example::os_error("mmap");
  return static_cast<Board*>(memory);
}

example::Status run_load(int argc, char** argv) {
  std::string board_path;
  int connections = 0;
  int seed = 0;
  int longest_life_ms = 60'000;
  example::CommandLine line("One side of scripts/chaos.");
  line.add("board", "the file that is shared with the driver", board_path);
  line.add("connections", "how many to keep open; 0 listens", connections);
  line.add("seed", "for every choice", seed);
  line.add("longest-life", "of a connection, in milliseconds", longest_life_ms);
  auto address = IBWSD_TRY(line.parse(argc, argv));
  Board* const board = IBWSD_TRY(map_board(board_path));
  if (prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) return example::os_error("prctl");

  std::optional<example::Socket> listener;
  if (connections == 0) {
    listener = IBWSD_TRY(example::listen_and_announce(address));
  }
  const Plan plan{address, static_cast<uint64_t>(connections), static_cast<uint64_t>(seed),
                  static_cast<uint64_t>(longest_life_ms)};
  Worker worker(plan, *board, std::move(listener));
  // Said while the sockets are open: closing them makes the peers fail too, and sooner.
  if (const example::Status ran = worker.run(); !ran) _exit(example::fail(ran.error()));
  return {};
}

}  // namespace
}  // namespace chaos

// In a forked child, LeakSanitizer cannot see what the parent's other threads point to.
extern "C" [[gnu::visibility("default")]] int __lsan_is_turned_off() {
  return getpid() != chaos::first_process ? 1 : 0;
}

int main(int argc, char** argv) {
  const example::Status status = chaos::run_load(argc, argv);
  return status ? 0 : example::fail(status.error());
}

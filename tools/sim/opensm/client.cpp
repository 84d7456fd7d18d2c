#include "tools/sim/opensm/client.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>

namespace ibwsd::sim {

OpenSmClient::~OpenSmClient() {
  // At the end of its input the helper leaves, and gives back its place among ibsim's few clients.
  socket_.reset();
  int status = 0;
  if (helper_ > 0 && waitpid(helper_, &status, 0) == helper_ && WIFSIGNALED(status)) {
    std::fprintf(stderr, "ibwsd-sim: the OpenSM helper died: %s\n", strsignal(WTERMSIG(status)));
  }
  std::error_code ignored;
  if (!directory_.empty()) std::filesystem::remove_all(directory_, ignored);
}

Status OpenSmClient::start(const std::filesystem::path& helper) {
  const char* umad_library = std::getenv("SA_FABRIC_PRELOAD");
  if (umad_library == nullptr)
    return make_error(ENOENT, "--opensm works only under tests/rigs/sa-fabric");

  // ibsim's library keeps a sysfs tree in the working directory.
  std::error_code no_directory;
  std::string pattern = std::filesystem::temp_directory_path(no_directory) / "ibwsd-sim-XXXXXX";
  std::array<int, 2> ends{};
  if (mkdtemp(pattern.data()) != nullptr) directory_ = pattern;
  if (directory_.empty() ||
      socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return system_error("cannot prepare the OpenSM helper", errno);
  }
  socket_.reset(ends[0]);
  const Descriptor helpers_end(ends[1]);

  helper_ = fork();
  if (helper_ < 0) return system_error("cannot start the OpenSM helper", errno);
  if (helper_ > 0) return {};
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(helpers_end.get(), STDIN_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  setenv("LD_PRELOAD", umad_library, 1);
  if (chdir(directory_.c_str()) == 0) execl(helper.c_str(), helper.c_str(), nullptr);
  std::fprintf(stderr, "ibwsd-sim: cannot run %s: %s\n", helper.c_str(), std::strerror(errno));
  _exit(1);
}

void OpenSmClient::send(const PathExchange& query) {
  ::send(socket_.get(), &query, sizeof query, MSG_NOSIGNAL);
}

std::optional<PathExchange> OpenSmClient::receive() {
  PathExchange answer{};
  if (recv(socket_.get(), &answer, sizeof answer, 0) != sizeof answer) return std::nullopt;
  return answer;
}

}  // namespace ibwsd::sim

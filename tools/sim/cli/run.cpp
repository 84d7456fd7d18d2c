// `ibwsd-sim run`: makes the fabric, and manages it for as long as the command runs.

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <csignal>

#include "tools/sanitizer_runtime.hpp"
#include "tools/sim/cli/run_options.hpp"
#include "tools/sim/common/topology.hpp"
#include "tools/sim/manager/server.hpp"

namespace ibwsd::sim {
namespace {

constexpr int kSignalledStatus = 128;
constexpr int kCannotExecute = 126;
constexpr int kNotFound = 127;

int fail(const std::string& what, int error) {
  return complain(kFailure, what + ": " + std::strerror(error));
}

// The simulator goes last, beneath any library that hooks the same calls. It replaces that of an
// enclosing fabric.
std::string preload_list(const std::string& library) {
  std::string list;
  const char* inherited = std::getenv("LD_PRELOAD");
  for (std::string_view rest = inherited != nullptr ? inherited : ""; !rest.empty();) {
    const std::string_view entry = rest.substr(0, rest.find_first_of(": "));
    rest.remove_prefix(std::min(entry.size() + 1, rest.size()));
    if (entry.empty() || entry == kSanitizerRuntime || entry.ends_with("/" IBWSD_SIM_LIBRARY))
      continue;
    list.append(entry) += ':';
  }
  return with_sanitizer_runtime(list + library);
}

// Runs the command, passes signals on to it, and stops the loop when it ends.
class Supervisor {
 public:
  explicit Supervisor(EventLoop& loop) : loop_(loop) {}

  // Returns an errno value, or zero.
  int start(Arguments command) {
    sigset_t handled;
    sigemptyset(&handled);
    for (const int number :
         {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGPIPE}) {
      sigaddset(&handled, number);
    }
    sigset_t original_mask;
    sigprocmask(SIG_BLOCK, &handled, &original_mask);
    // If it is ignored, the command's status is thrown away.
    const sighandler_t original_action = signal(SIGCHLD, SIG_DFL);
    signals_.reset(signalfd(-1, &handled, SFD_CLOEXEC));
    if (!signals_) return errno;

    child_ = fork();
    if (child_ < 0) return errno;
    if (child_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      signal(SIGCHLD, original_action);
      sigprocmask(SIG_SETMASK, &original_mask, nullptr);
      execvp(command.front(), command.data());
      const int error = errno;
      fail(std::string("cannot run ") + command.front(), error);
      _exit(error == ENOENT ? kNotFound : kCannotExecute);
    }
    watch_.emplace(loop_, signals_.get(), [this] { take_signal(); });
    return 0;
  }

  int exit_status() const { return exit_status_; }

 private:
  void take_signal() {
    signalfd_siginfo signal{};
    if (read(signals_.get(), &signal, sizeof signal) != sizeof signal) return;
    const auto number = static_cast<int>(signal.ssi_signo);
    // The terminal's keys have reached the command already, and SIGPIPE is the manager's own.
    const bool from_keyboard =
        signal.ssi_code == SI_KERNEL && (number == SIGINT || number == SIGQUIT);
    if (number != SIGCHLD && number != SIGPIPE && !from_keyboard) kill(child_, number);

    int status = 0;
    if (number != SIGCHLD || waitpid(child_, &status, WNOHANG) != child_) return;
    exit_status_ = WIFEXITED(status) ? WEXITSTATUS(status) : kSignalledStatus + WTERMSIG(status);
    watch_.reset();
    loop_.stop();
  }

  EventLoop& loop_;
  Descriptor signals_;
  std::optional<ReadWatch> watch_;
  pid_t child_ = -1;
  int exit_status_ = kFailure;
};

// The manager holds a descriptor for every event channel of every process.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// libuv aborts if it is given descriptor 0, 1 or 2. The command still finds them closed.
void fill_closed_standard_descriptors() {
  Descriptor filler;
  do {
    filler.release();
    filler.reset(open("/dev/null", O_RDONLY | O_CLOEXEC));
  } while (filler && filler.get() <= STDERR_FILENO);
}

int run_fabric(const RunOptions& options, const std::string& library) {
  EventLoop loop;
  if (loop.error() != 0) return fail("cannot make an event loop", loop.error());
  const std::unique_ptr<Manager> manager = Manager::create(loop, options.fabric);
  if (!manager) return fail("cannot make the fabric's memory", errno);
  if (options.fabric.opensm_helper) {
    const Status used = manager->sa().use_opensm(*options.fabric.opensm_helper);
    if (!used) return complain(kFailure, used.error().message);
  }
  Server server(loop, *manager);
  if (const int error = server.listen(); error != 0) {
    return fail("cannot listen at " + server.path(), error);
  }
  if (options.fabric.ibacm) {
    const std::string path = server.path() + std::string(kIbacmSuffix);
    if (const int error = manager->ibacm().listen(path); error != 0) {
      return fail("cannot listen at " + path, error);
    }
  }

  setenv(kFabricVariable, server.address().c_str(), 1);
  setenv("LD_PRELOAD", preload_list(library).c_str(), 1);
  setenv("IBWSD_SHM", "0", 1);
  Supervisor supervisor(loop);
  if (const int error = supervisor.start(options.command); error != 0) {
    return fail("cannot start the command", error);
  }
  raise_descriptor_limit();
  loop.run();
  return supervisor.exit_status();
}

}  // namespace

int run_command(Arguments arguments) {
  const auto options = parse_run_options(arguments);
  if (const int* status = std::get_if<int>(&options)) return *status;
  if (const char* host = std::getenv(kHostVariable);
      host != nullptr && *host != '\0' && !parse_host(host)) {
    return complain(kUsageError,
                    std::string(kHostVariable) + " must be a or b, not '" + host + "'");
  }
  const std::string library = library_directory() / IBWSD_SIM_LIBRARY;
  if (access(library.c_str(), R_OK) != 0) return fail("cannot read " + library, errno);
  if (library.find_first_of(": ") != std::string::npos) {
    return complain(kFailure, "LD_PRELOAD cannot hold a space or a colon, as in " + library);
  }
  fill_closed_standard_descriptors();
  return run_fabric(std::get<RunOptions>(options), library);
}

}  // namespace ibwsd::sim

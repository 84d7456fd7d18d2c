#include "tests/differential/heir.hpp"

#include <fcntl.h>
#include <spawn.h>

#include "provider/support/unique_fd.hpp"
#include "tests/differential/moves.hpp"
#include "tests/differential/report.hpp"

namespace differential {
namespace {

using Start = Errand::Start;
using Task = Errand::Task;

constexpr const char* kProgram = "/proc/self/exe";
// Above the descriptors of any sequence, and below the library's.
constexpr int kInheritedNumber = 500;

std::string orders_for(const End& end, const Errand& errand, int fd, int report_fd) {
  const Transfer& transfer = errand.transfer;
  std::string orders = text(
      fd, ' ', report_fd, ' ', end.sent, ' ', end.received, ' ', static_cast<int>(errand.task), ' ',
      errand.closes, ' ', static_cast<int>(transfer.form), ' ', transfer.size, ' ', transfer.flags);
  for (const size_t cut : transfer.cuts) {
    orders += text(' ', cut);
  }
  return orders;
}

std::vector<char*> environment(bool preloaded) {
  std::vector<char*> variables;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (preloaded || !std::string_view(*variable).starts_with("LD_PRELOAD=")) {
      variables.push_back(*variable);
    }
  }
  variables.push_back(nullptr);
  return variables;
}

// These three start the program with `from` as its descriptor `to`.
pid_t by_fork(int from, int to, char* const* words, char* const* variables) {
  const pid_t child = must(fork(), "fork");
  if (child == 0) {
    must(dup2(from, to), "dup2");
    must(execve(kProgram, words, variables), "execve");
  }
  return child;
}

pid_t by_vfork(int from, int to, char* const* words, char* const* variables) {
  // NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork): as Python
  // does
  const pid_t child = vfork();
  if (child == 0) {
    if (dup2(from, to) == to) {
      execve(kProgram, words, variables);
    }
    _exit(127);
  }
  // NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
  return must(child, "vfork");
}

pid_t by_spawn(int from, int to, char* const* words, char* const* variables) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, from, to);
  pid_t child = 0;
  errno = posix_spawn(&child, kProgram, &actions, nullptr, words, variables);
  must(-errno, "posix_spawn");
  posix_spawn_file_actions_destroy(&actions);
  return child;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Errand& errand) {
  constexpr std::array kStarts{"fork and exec", "vfork and exec", "posix_spawn"};
  stream << "a program from " << kStarts.at(static_cast<size_t>(errand.start)) << " inherits it"
         << (errand.as_standard_input ? " as descriptor 0" : "");
  if (errand.task != Task::kExit) {
    stream << (errand.task == Task::kSend ? ", sends " : ", receives ") << errand.transfer;
  }
  return stream << (errand.closes ? ", and closes" : ", and exits");
}

Outcome in_new_program(End& end, const Errand& errand, bool preloaded) {
  std::array<int, 2> channel{};
  must(pipe2(channel.data(), O_NONBLOCK), "pipe");
  const ibwsd::UniqueFd reading(channel[0]);
  const ibwsd::UniqueFd writing(channel[1]);

  const int number = errand.as_standard_input ? STDIN_FILENO : kInheritedNumber;
  const std::string orders = orders_for(end, errand, number, writing.get());
  const std::array<const char*, 4> words{"differential", kHeirFlag.data(), orders.c_str()};
  constexpr std::array kStarters{by_fork, by_vfork, by_spawn};
  const pid_t child = kStarters.at(static_cast<size_t>(errand.start))(
      end.fd(), number, const_cast<char**>(words.data()), environment(preloaded).data());
  await_success(child, "the new program");

  ChildReport report{};
  must(read(reading.get(), &report, sizeof report), "reading the new program's report");
  return report.apply_to(end);
}

void run_errand(const std::string& orders) {
  End end{{-1}};
  Transfer transfer;
  int report_fd = -1;
  int task = 0;
  int form = 0;
  bool closes = false;
  std::istringstream fields(orders);
  if (!(fields >> end.descriptors[0] >> report_fd >> end.sent >> end.received >> task >> closes >>
        form >> transfer.size >> transfer.flags)) {
    fail("the new program cannot read its orders: ", orders);
  }
  transfer.form = static_cast<Transfer::Form>(form);
  for (size_t cut = 0; fields >> cut;) {
    transfer.cuts.push_back(cut);
  }

  count_broken_pipe_signals();
  Outcome outcome;
  if (static_cast<Task>(task) == Task::kSend) {
    outcome = send_all(end, transfer);
  } else if (static_cast<Task>(task) == Task::kReceive) {
    outcome = receive_once(end, transfer);
  }
  if (closes) {
    close_all(end);
  }
  const ChildReport report{outcome, end.sent, end.received};
  must(write(report_fd, &report, sizeof report), "writing the report");
}

}  // namespace differential

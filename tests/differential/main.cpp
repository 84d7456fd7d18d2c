// Runs each sequence in a process of its own, so that a crash or a hang still shows its calls.
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cxxopts.hpp>
#include <iostream>

#include "tests/differential/heir.hpp"
#include "tests/differential/moves.hpp"
#include "tests/differential/report.hpp"
#include "tests/differential/sequence.hpp"

namespace differential {
namespace {

constexpr std::string_view kLastLine = "the sequence is over\n";

// False if the writers fall silent before they end.
bool read_to_end(int fd, std::string& trace) {
  std::array<char, 4096> buffer{};
  while (by_poll(fd, POLLIN, 2 * patience_ms) != 0) {
    const ssize_t size = must(read(fd, buffer.data(), buffer.size()), "read");
    if (size == 0) {
      return true;
    }
    trace.append(buffer.data(), size);
  }
  return false;
}

bool passes(uint64_t seed, const std::set<std::string>& left_out, std::string& trace) {
  std::array<int, 2> output{};
  must(pipe2(output.data(), O_CLOEXEC), "pipe");
  const pid_t group = must(fork(), "fork");
  setpgid(group, group);
  if (group == 0) {
    dup2(output[1], STDOUT_FILENO);
    dup2(output[1], STDERR_FILENO);
    count_broken_pipe_signals();
    Sequence(seed, left_out).run();
    std::cout << kLastLine << std::flush;
    _exit(0);
  }
  close(output[1]);
  if (!read_to_end(output[0], trace)) {
    trace += "FAILED: it hangs\n";
    kill(-group, SIGKILL);
  }
  close(output[0]);

  bool passed = trace.find(kLastLine) != std::string::npos;
  for (int status = 0; waitpid(-group, &status, 0) > 0; passed = passed && status == 0) {
    trace +=
        WIFSIGNALED(status) ? text("a process was ended by signal ", WTERMSIG(status), '\n') : "";
  }
  // The library's relays leave the group.
  while (waitpid(-1, nullptr, WNOHANG) > 0) {
  }
  if (trace.find("cable") != std::string::npos) {
    set_cable(1, true);
    set_cable(2, true);
  }
  return passed && trace.find("] error: ") == std::string::npos;
}

int run(int count, char** words) {
  if (count == 3 && words[1] == kHeirFlag) {
    run_errand(words[2]);
    return 0;
  }
  cxxopts::Options options("differential",
                           "Compares ibwsd with kernel TCP on random sequences of socket calls.\n"
                           "Start it by: ibwsd-sim run -- ibwsd run -- differential");
  options.add_options()                                                                     //
      ("seed", "The first sequence", cxxopts::value<uint64_t>()->default_value("1"))        //
      ("count", "How many sequences", cxxopts::value<uint64_t>()->default_value("100"))     //
      ("without", "Steps to leave out", cxxopts::value<std::vector<std::string>>(), "A,B")  //
      ("patience", "The longest wait", cxxopts::value(patience_ms), "MS")                   //
      ("keep-going", "Go on after a failure")                                               //
      ("verbose", "Show the calls of sequences that pass too")                              //
      ("h,help", "Show this text");
  const auto given = options.parse(count, words);
  if (given.count("help") > 0 || !given.unmatched().empty()) {
    std::cout << options.help() << "\nSteps:";
    for (const std::string& name : Sequence::step_names()) {
      std::cout << ' ' << name;
    }
    std::cout << '\n';
    return given.unmatched().empty() ? 0 : 2;
  }
  std::set<std::string> left_out;
  if (given.count("without") > 0) {
    for (const std::string& name : given["without"].as<std::vector<std::string>>()) {
      if (!Sequence::step_names().contains(name)) {
        throw std::invalid_argument("there is no step '" + name + "'; --help lists them");
      }
      left_out.insert(name);
    }
  }

  // A pulled cable then breaks a queue pair in milliseconds.
  setenv("IBWSD_PKT_LIFE", "-8", 0);
  setenv("IBWSD_HOLD_DOWN", "1", 0);
  // A sequence may go on in an orphan.
  must(prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl");
  pattern(0, kLargestCall);  // Made once, for all the children.

  const auto first = given["seed"].as<uint64_t>();
  const auto sequences = given["count"].as<uint64_t>();
  uint64_t failures = 0;
  for (uint64_t seed = first; seed - first < sequences; ++seed) {
    std::string trace;
    const bool passed = passes(seed, left_out, trace);
    if (!passed || given.count("verbose") > 0) {
      note(trace, "seed ", seed, passed ? " passed" : " failed");
    }
    if (!passed && given.count("keep-going") == 0) {
      return 1;
    }
    failures += passed ? 0 : 1;
  }
  note(sequences - failures, " of ", sequences, " sequences from seed ", first, " passed");
  return failures > 0 ? 1 : 0;
}

}  // namespace
}  // namespace differential

int main(int count, char** words) {
  try {
    return differential::run(count, words);
  } catch (const std::exception& error) {
    std::cerr << "differential: " << error.what() << '\n';
    return 2;
  }
}

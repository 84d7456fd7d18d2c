// The cost of calls that have nothing to do with sockets.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <vector>

#include "tools/bench/probe/probe.hpp"

namespace probe {
namespace {

// Enough to hide the cost of reading the clock.
constexpr int kPairsPerBatch = 128;

// A histogram's steps are as large as the difference that is looked for.
double median_call_ns(std::vector<Clock::duration>& batches) {
  std::ranges::sort(batches);
  return static_cast<double>(batches[batches.size() / 2].count()) / (2 * kPairsPerBatch);
}

// `rewind` runs once for each batch.
Status time_writes_and_reads(const Options& options, const UniqueFd& writer, const UniqueFd& reader,
                             auto rewind) {
  // A socket library may stay dormant in a process that has no connection.
  auto listener = IBWSD_TRY(Socket::listen(options.address));
  auto connection = IBWSD_TRY(Socket::connect(options.address));

  // Two processes differ by more than a hook costs, so libc's own calls take turns in this one.
  // They come from a second copy of libc, since the symbols of the first lead to the hooks.
  void* libc = dlmopen(LM_ID_NEWLM, "libc.so.6", RTLD_NOW);
  if (libc == nullptr) return os_error("dlmopen");
  const std::array writes{&write, reinterpret_cast<decltype(&write)>(dlsym(libc, "write"))};
  const std::array reads{&read, reinterpret_cast<decltype(&read)>(dlsym(libc, "read"))};
  std::array<std::vector<Clock::duration>, 2> times;
  const Clock::time_point end = Clock::now() + options.duration;
  for (size_t way = 0; Clock::now() < end || times[1].empty(); way = 1 - way) {
    const Clock::time_point before = Clock::now();
    char byte = 0;
    for (int pair = 0; pair < kPairsPerBatch; ++pair) {
      if (writes[way](writer.get(), &byte, 1) != 1 || reads[way](reader.get(), &byte, 1) != 1) {
        return os_error("write and read");
      }
    }
    times[way].push_back(Clock::now() - before);
    if (!rewind()) return os_error("lseek");
  }
  std::printf(R"({"name": "call", "median_ns": %.2f, "libc_ns": %.2f})"
              "\n",
              median_call_ns(times[0]), median_call_ns(times[1]));
  return {};
}

}  // namespace

Status time_file(const Options& options) {
  // In memory, so that no disk adds noise.
  const UniqueFd writer(memfd_create("file", MFD_CLOEXEC));
  if (!writer) return os_error("memfd_create");
  const std::string path = "/proc/self/fd/" + std::to_string(writer.get());
  const UniqueFd reader(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!reader) return os_error("cannot open " + path);
  return time_writes_and_reads(options, writer, reader, [&] {
    return lseek(writer.get(), 0, SEEK_SET) == 0 && lseek(reader.get(), 0, SEEK_SET) == 0;
  });
}

Status time_pipe(const Options& options) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return os_error("pipe2");
  return time_writes_and_reads(options, UniqueFd(ends[1]), UniqueFd(ends[0]), [] { return true; });
}

Status time_start(const Options& options) {
  std::string path = "/bin/true";
  const std::array<char*, 2> arguments{path.data(), nullptr};
  const auto run_child = [&] {
    pid_t child = 0;
    errno = posix_spawn(&child, path.c_str(), nullptr, nullptr, arguments.data(), environ);
    int status = 0;
    return errno == 0 && waitpid(child, &status, 0) == child && status == 0;
  };
  return report(time_each(options.duration, "cannot run /bin/true", run_child), "process");
}

}  // namespace probe

// The measurements for which there is no outside tool. It is a plain program, and knows nothing of
// what may be preloaded into it.
#include <map>

#include "examples/support/command_line.hpp"
#include "tools/bench/probe/probe.hpp"

int main(int argc, char** argv) {
  using namespace probe;
  constexpr uint64_t kLargestBlock = 1 << 30;
  const std::map<std::string, Status (*)(const Options&)> modes{
      {"ring-server", serve_ring},   {"ring", time_ring},
      {"file", time_file},           {"pipe", time_pipe},
      {"crowd-server", serve_crowd}, {"crowd", drive_crowd},
      {"start", time_start},         {"blocks-server", receive_blocks},
      {"blocks", send_blocks}};
  std::string names;
  for (const auto& [name, run] : modes) names += " " + name;

  Options options;
  std::string mode;
  std::string duration = "1";
  std::string size = "64K";
  example::CommandLine command_line(
      "Times a bare ring, plain calls, large blocks or many connections.");
  command_line.add("m,mode", "One of:" + names, mode);
  command_line.add("t,duration", "Seconds", duration);
  command_line.add("c,connections", "How many the crowd has", options.connections);
  command_line.add("s,size", "Bytes in a block", size);
  command_line.add("path", "Where the ring's server is listening", options.path);
  auto address = command_line.parse(argc, argv);
  if (!address) return example::fail(address.error(), example::kExitUsage);
  auto seconds = example::parse_seconds("--duration", duration);
  if (!seconds) return example::fail(seconds.error(), example::kExitUsage);
  auto bytes = example::parse_bytes("--size", size);
  if (!bytes) return example::fail(bytes.error(), example::kExitUsage);
  if (*bytes == 0 || *bytes > kLargestBlock) {
    return example::fail({EINVAL, "--size takes 1 to 1G"}, example::kExitUsage);
  }
  if (!modes.contains(mode)) {
    return example::fail({EINVAL, "--mode takes one of:" + names}, example::kExitUsage);
  }
  options.address = *address;
  options.size = *bytes;
  options.duration = std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(*seconds));

  auto status = modes.at(mode)(options);
  return status ? 0 : example::fail(status.error());
}

#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ibwsd {

inline constexpr uint32_t kSendQueueDepth = 64;

inline constexpr const char* kDefaultRuntimeDir = "/run/ibwsd";

using FilePath = std::array<char, 4096>;
using SummaryTicket = std::array<char, 32>;

// Defaults come from the table in settings.cpp.
struct Settings {
  size_t smallest_read() const { return read_from > 0 ? read_from : 1 << 20; }

  bool use_apm;
  bool strict;
  bool shm;
  bool offload_short;
  int sa_retry;
  std::chrono::microseconds sa_timeout;
  int cm_retry;
  int rails;
  int tos;
  std::array<char, 512> devices;  // See device_filter.hpp.
  int qp_retry;
  int pkt_life;
  int max_inline;
  int signal_every;
  int poll;
  bool no_read;
  int read_from;
  std::array<uint64_t, 16> service_cpus;  // All zero: the process's own.
  std::chrono::microseconds offload_after;
  std::chrono::microseconds hold_down;
  std::chrono::microseconds trial_after;
  int dbg_level;
  int dbg_flags;
  std::string_view rules;        // In the environment, so only for a moment.
  SummaryTicket summary_ticket;  // All zero: none.
  // These come last, so that a process without them touches one page.
  FilePath runtime_dir;  // Empty: none.
  FilePath key_file;
  FilePath log_file;
};

struct SettingRow {
  const char* name;
  const char* default_value;
  const char* help;
  std::string (*legal)();
  // Leaves `settings` alone and returns false if the text is not legal.
  bool (*parse)(std::string_view text, Settings& settings);
};

struct BadSetting {
  std::string name;
  std::string message;
};

std::span<const SettingRow> setting_rows();

// Reads the environment. An empty variable counts as unset; a bad one gets its default. Names
// that look misspelt are bad too.
Settings read_settings(std::vector<BadSetting>& bad);

// The process's settings. load_settings() fills them, once, and warns about the bad ones.
inline constinit Settings loaded_settings{};
inline const Settings& settings() {
  return loaded_settings;
}
void load_settings();

}  // namespace ibwsd

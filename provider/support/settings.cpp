#include "provider/support/settings.hpp"

#include <pthread.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "provider/support/device_filter.hpp"
#include "provider/support/log.hpp"
#include "provider/support/once.hpp"
#include "provider/support/rules.hpp"
#include "provider/support/spelling.hpp"
#include "provider/support/text.hpp"

namespace ibwsd {
namespace {

bool strip_hex_prefix(std::string_view& text) {
  const bool hex = is_word(text.substr(0, 2), "0x");
  text.remove_prefix(hex ? 2 : 0);
  return hex;
}

template <bool Settings::*kField>
struct Switch {
  static std::string legal() { return "0 or 1 (also false/true, no/yes, off/on)"; }
  static bool parse(std::string_view text, Settings& settings) {
    constexpr std::array kWords{"0", "1", "false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < kWords.size(); ++i) {
      if (is_word(text, kWords[i])) {
        settings.*kField = i % 2 == 1;
        return true;
      }
    }
    return false;
  }
};

template <int Settings::*kField, int kLeast, int kMost>
struct Number {
  static std::string legal() { return std::to_string(kLeast) + " to " + std::to_string(kMost); }
  static bool parse(std::string_view text, Settings& settings) {
    text.remove_prefix(text.starts_with('+') && !text.starts_with("+-") ? 1 : 0);
    const int base = strip_hex_prefix(text) ? 16 : 10;
    const auto value = whole_number(text, base);
    if (!value || *value < kLeast || *value > kMost) {
      return false;
    }
    settings.*kField = static_cast<int>(*value);
    return true;
  }
};

template <std::chrono::microseconds Settings::*kField, int64_t kLeastMs, int64_t kMostMs>
struct Time {
  static std::string legal() {
    return std::to_string(kLeastMs) + " to " + std::to_string(kMostMs) +
           " ms (the unit may be given: us, ms or s)";
  }
  static bool parse(std::string_view text, Settings& settings) {
    const size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
    const std::string_view unit = trimmed(text.substr(digits));
    const auto count = whole_number(text.substr(0, digits), 10);
    int64_t microseconds_each = 1000;
    if (is_word(unit, "us")) {
      microseconds_each = 1;
    } else if (is_word(unit, "s")) {
      microseconds_each = 1'000'000;
    } else if (!unit.empty() && !is_word(unit, "ms")) {
      return false;
    }
    if (!count || *count > kMostMs * 1000 / microseconds_each ||
        *count * microseconds_each < kLeastMs * 1000) {
      return false;
    }
    settings.*kField = std::chrono::microseconds(*count * microseconds_each);
    return true;
  }
};

struct CpuMask {
  static std::string legal() { return "a hexadecimal mask of up to 1024 CPUs, as for taskset"; }
  static bool parse(std::string_view text, Settings& settings) {
    strip_hex_prefix(text);
    decltype(settings.service_cpus) mask{};
    if (text.empty() || text.size() > mask.size() * 16) {
      return false;
    }
    for (size_t i = 0; i < text.size(); ++i) {
      const auto digit = whole_number(text.substr(text.size() - 1 - i, 1), 16);
      if (!digit) {
        return false;
      }
      mask[i / 16] |= static_cast<uint64_t>(*digit) << (4 * (i % 16));
    }
    settings.service_cpus = mask;
    return true;
  }
};

template <FilePath Settings::*kField>
struct FileName {
  static std::string legal() { return "a path of up to 4095 bytes"; }
  static bool parse(std::string_view text, Settings& settings) {
    FilePath& path = settings.*kField;
    if (text.size() >= path.size()) {
      return false;
    }
    path[text.copy(path.data(), text.size())] = '\0';
    return true;
  }
};

// It is opened late, when the program may have another working directory.
struct RuntimeDir {
  static std::string legal() { return "an absolute path, or none"; }
  static bool parse(std::string_view text, Settings& settings) {
    const bool none = is_word(text, "none");
    return (none || text.starts_with('/')) &&
           FileName<&Settings::runtime_dir>::parse(none ? "" : text, settings);
  }
};

struct DeviceFilter {
  static std::string legal() {
    return "NAME or NAME:PORT, several with commas between; a leading ^ for those to avoid";
  }
  static bool parse(std::string_view text, Settings& settings) {
    if (text.size() >= settings.devices.size() || !is_device_filter(text)) {
      return false;
    }
    settings.devices[text.copy(settings.devices.data(), text.size())] = '\0';
    return true;
  }
};

// read_rules() judges it: a wrong one must not get the default, which offloads everything.
struct RulesText {
  static std::string legal() { return "rules separated by semicolons, or the path of a file"; }
  static bool parse(std::string_view text, Settings& settings) {
    settings.rules = text;
    return true;
  }
};

struct Ticket {
  static std::string legal() { return "32 characters"; }
  static bool parse(std::string_view text, Settings& settings) {
    SummaryTicket& ticket = settings.summary_ticket;
    if (!text.empty() && text.size() != ticket.size()) {
      return false;
    }
    text.copy(ticket.data(), ticket.size());
    return true;
  }
};

template <typename Kind>
constexpr SettingRow row(const char* name, const char* default_value, const char* help) {
  return {name, default_value, help, Kind::legal, Kind::parse};
}

constexpr std::array kRows{
    row<Switch<&Settings::use_apm>>("IBWSD_USE_APM", "0",
                                    "Keep an alternate path or a standby queue pair ready for a "
                                    "fault. Needed at both ends. `ibwsd run --apm`."),
    row<Switch<&Settings::strict>>(
        "IBWSD_NO_IPOIB", "0", "Fail instead of falling back to kernel TCP. `ibwsd run --strict`."),
    row<Number<&Settings::rails, 1, 2>>(
        "IBWSD_RAILS", "1", "Rails over which a client spreads its connections to each peer."),
    row<DeviceFilter>(
        "IBWSD_DEVICES", "",
        "The RDMA devices and ports to use; without it, all. A name may have * and ?."),
    row<Number<&Settings::tos, 0, 255>>(
        "IBWSD_TOS", "0",
        "Traffic class on RoCE (four times the DSCP), or QoS class on InfiniBand, for sockets "
        "without an IP_TOS or IPV6_TCLASS of their own. 0: the port's default."),
    row<Switch<&Settings::shm>>("IBWSD_SHM", "1",
                                "Use shared memory when both ends are on one host."),
    row<RuntimeDir>("IBWSD_RUNTIME_DIR", kDefaultRuntimeDir,
                    "Containers that share this directory use shared memory with each other. The "
                    "default need not exist. docs/deploy.md shows how."),
    row<RulesText>("IBWSD_RULES", "",
                   "Which programs, networks and ports to offload; without it, all. If it is "
                   "wrong, none. docs/rules.md has the format."),
    row<Time<&Settings::offload_after, 0, 3'600'000>>(
        "IBWSD_OFFLOAD_AFTER", "2",
        "Set-up starts at a connection's first I/O past this age. 0: at connect. Up to 2 ms, a "
        "further connection to a peer that has had a link does not wait."),
    row<Switch<&Settings::offload_short>>(
        "IBWSD_OFFLOAD_SHORT", "0",
        "Set links up even while recent connections have been too short to repay theirs."),
    row<Time<&Settings::trial_after, 0, 3'600'000>>(
        "IBWSD_TRIAL_AFTER", "15000",
        "A process whose threads have slept for most messages this long tries whether the kernel "
        "is faster. 0: never."),
    row<Time<&Settings::hold_down, 1, 3'600'000>>(
        "IBWSD_HOLD_DOWN", "2000",
        "Wait before a path that has failed is used again. Each flap doubles it, to at most 32 "
        "times this."),
    row<FileName<&Settings::key_file>>(
        "IBWSD_KEY_FILE", "",
        "A file with a secret that both hosts share, to authenticate set-up."),
    row<Number<&Settings::sa_retry, 0, 100>>("IBWSD_SA_RETRY", "4",
                                             "Repeats of a path query that got no answer."),
    row<Time<&Settings::sa_timeout, 1, 60'000>>("IBWSD_SA_TIMEOUT", "500",
                                                "Wait for the answer to one path query."),
    row<Number<&Settings::cm_retry, 4, 15>>(
        "IBWSD_CM_RETRY", "4", "Connection requests sent, 2 s apart, before giving up."),
    row<Number<&Settings::qp_retry, 0, 7>>("IBWSD_QP_RETRY", "6",
                                           "Resends of a packet before its path counts as broken."),
    row<Number<&Settings::pkt_life, -31, 31>>(
        "IBWSD_PKT_LIFE", "0",
        "Added to the path's packet lifetime; the sum is clamped to 0..31. Each step doubles or "
        "halves the ack time-out, which is first capped at 14 (67 ms)."),
    row<Number<&Settings::max_inline, 0, 1024>>(
        "IBWSD_INLINE", "1024",
        "Largest send, in bytes, that travels inside its work request. The queue pair's own limit "
        "applies too."),
    row<Number<&Settings::signal_every, 1, kSendQueueDepth / 2>>(
        "IBWSD_SIGNAL_EVERY", "16", "Ask for a completion on every Nth send."),
    row<Switch<&Settings::no_read>>("IBWSD_NO_READ", "0",
                                    "Copy large transfers through the rings too: no RDMA READ."),
    row<Number<&Settings::read_from, 0, 1 << 30>>(
        "IBWSD_READ_FROM", "0",
        "Blocking sends and reads of this many bytes or more use RDMA READ. 0: from 1 MiB, while "
        "that is timed to be faster than copying."),
    row<Number<&Settings::poll, 0, 1'000'000'000>>(
        "IBWSD_POLL", "500",
        "Most empty polls before a waiting thread sleeps. 0 never spins. Up to the default, a spin "
        "ends as soon as another thread wants the CPU, and a process with more busy threads than "
        "CPUs does not spin. A CPU quota limits spinning at any value."),
    row<CpuMask>("IBWSD_POLL_THREAD_AFFINITY_MASK", "0",
                 "CPUs of the service thread. 0: those of the process."),
    row<Number<&Settings::dbg_level, 0, 4>>(
        "IBWSD_DBG_LEVEL", "1",
        "What to log: 0 nothing, 1 errors, 2 warnings, 3 each connection's moves, 4 every step."),
    row<Number<&Settings::dbg_flags, 0, 15>>(
        "IBWSD_DBG_FLAGS", "15",
        "Parts that log below the error level, summed: 1 sockets, 2 set-up, 4 devices and paths, "
        "8 queue pairs."),
    row<FileName<&Settings::log_file>>("IBWSD_LOG_FILE", "",
                                       "Append the log to this file instead of standard error."),
    row<Ticket>("IBWSD_SUMMARY_TICKET", "",
                "Set by `ibwsd run --summary`, so that the command's processes find it."),
};

}  // namespace

std::span<const SettingRow> setting_rows() {
  return kRows;
}

namespace {

// `result` is all zero, which is what an empty default means.
void read_settings_into(Settings& result, std::vector<BadSetting>& bad) {
  for (const SettingRow& setting : kRows) {
    if (*setting.default_value != '\0') {
      setting.parse(setting.default_value, result);
    }
    const char* given = secure_getenv(setting.name);
    const std::string_view text = trimmed(given != nullptr ? given : "");
    if (!text.empty() && !setting.parse(text, result)) {
      const char* fallback = *setting.default_value != '\0' ? setting.default_value : "none";
      bad.push_back({setting.name, std::string(setting.name) + "=" + std::string(text) +
                                       " is not legal: expected " + setting.legal() +
                                       "; using the default, " + fallback});
    }
  }
  for (UnknownName& unknown : unknown_names()) {
    if (unknown.looks_misspelt) {
      bad.push_back(std::move(unknown.setting));
    }
  }
}

void read_settings_and_rules() {
  std::vector<BadSetting> bad;
  read_settings_into(loaded_settings, bad);
  loaded_rules = new Rules(read_rules(std::exchange(loaded_settings.rules, {}), bad));
  for (const BadSetting& setting : bad) {
    log_always(Level::kWarning, setting.message);
  }
}

}  // namespace

Settings read_settings(std::vector<BadSetting>& bad) {
  Settings result{};
  read_settings_into(result, bad);
  return result;
}

void load_settings() {
  run_once<read_settings_and_rules>();
}

}  // namespace ibwsd

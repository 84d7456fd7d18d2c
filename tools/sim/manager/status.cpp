#include "tools/sim/manager/status.hpp"

#include <arpa/inet.h>

#include "tools/sim/common/topology.hpp"
#include "tools/sim/manager/settings.hpp"

namespace ibwsd::sim {
namespace {

// Every string here is the simulator's own, and needs no escapes.
std::string quoted(std::string_view text) {
  return '"' + std::string(text) + '"';
}

// A JSON object or array. Those with a depth put each member on a line of its own.
class Json {
 public:
  static Json object(size_t depth = 0) { return {'{', '}', depth}; }
  static Json array(size_t depth) { return {'[', ']', depth}; }

  Json& add(const Json& element) { return append(element.text()); }
  Json& add(std::string_view key, const Json& value) { return member(key, value.text()); }
  Json& add(std::string_view key, std::string_view value) { return member(key, quoted(value)); }
  Json& add(std::string_view key, uint64_t value) { return member(key, std::to_string(value)); }
  Json& add_null(std::string_view key) { return member(key, "null"); }

  std::string text() const {
    return open_ + members_ + (depth_ == 0 || members_.empty() ? "" : line(depth_ - 1)) + close_;
  }

 private:
  Json(char open, char close, size_t depth) : open_(open), close_(close), depth_(depth) {}

  static std::string line(size_t depth) { return '\n' + std::string(2 * depth, ' '); }
  Json& member(std::string_view key, const std::string& value) {
    return append(quoted(key) + ": " + value);
  }
  Json& append(const std::string& member) {
    if (!members_.empty()) members_ += depth_ == 0 ? ", " : ",";
    if (depth_ != 0) members_ += line(depth_);
    members_ += member;
    return *this;
  }

  char open_;
  char close_;
  size_t depth_;
  std::string members_;
};

std::string_view host_name(uint8_t host) {
  return host == 0 ? "a" : "b";
}

std::string_view up_or_down(bool up) {
  return up ? "up" : "down";
}

// As on the command line: 1 or 2 whatever the profile, and 0 for none.
uint64_t port_number(PortId port) {
  return port == kNoPort ? 0 : rail_of(port) + 1;
}

std::string gid_text(const ibv_gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, gid.raw, text.data(), text.size());
}

Json describe_hosts(const Fabric& fabric, const Traffic& traffic) {
  Json hosts = Json::object(2);
  for (uint8_t host = 0; host < kHosts; ++host) {
    Json ports = Json::object(3);
    for (unsigned rail = 0; rail < kRails; ++rail) {
      const PortId port = port_id(host, rail);
      ports.add(std::to_string(port_number(port)),
                Json::object()
                    .add("state", up_or_down(fabric.ports[port].up))
                    .add("lid", fabric.ports[port].lid)
                    .add("gid", gid_text(gid_of(fabric, port)))
                    .add("bytes_sent", traffic.bytes_sent[port])
                    .add("loss", kLossNames.at(static_cast<size_t>(fabric.ports[port].loss.load())))
                    .add("device", fabric.ports[port].device == kNoDevice ? "removed" : "present"));
    }
    hosts.add(host_name(host), ports);
  }
  return hosts;
}

Json describe_limits(const Quotas& quotas) {
  Json hosts = Json::object(2);
  for (uint8_t host = 0; host < kHosts; ++host) {
    Json kinds = Json::object();
    for (size_t index = 0; index < kLimitNames.size(); ++index) {
      const auto kind = static_cast<Limit>(index);
      const uint64_t limit = quotas.limit(host, kind);
      Json amounts = Json::object().add("used", quotas.used(host, kind));
      kinds.add(kLimitNames[index],
                limit == kUnlimited ? amounts.add_null("limit") : amounts.add("limit", limit));
    }
    hosts.add(host_name(host), kinds);
  }
  return hosts;
}

Json describe_qp(const QpSlot& qp, QpWord word, pid_t pid) {
  constexpr std::array<std::string_view, 8> kStates{"RESET", "INIT", "RTR", "RTS",
                                                    "SQD",   "SQE",  "ERR", "UNKNOWN"};
  constexpr std::array<std::string_view, 4> kMigration{"MIGRATED", "REARM", "ARMED", "UNKNOWN"};
  return Json::object()
      .add("host", host_name(host_of(word.local)))
      .add("pid", pid)
      .add("qpn", word.qpn)
      .add("pd", qp.pd)
      .add("traffic_class", qp.traffic_class)
      .add("service_level", qp.service_levels[word.migrations % 2])
      .add("state", kStates[word.state])
      .add("port", port_number(word.local))
      .add("alt_port", port_number(word.alternate_local))
      .add("migration_state", kMigration[word.migration])
      .add("ack_timeout", qp.timeout)
      .add("retry_count", qp.retry_count)
      .add("mtu", qp.mtu == 0 ? 0 : mtu_bytes(qp.mtu));
}

Json describe_totals(const Fabric& fabric, const Hardware& hardware, const Ledger& ledger,
                     const Traffic& traffic, const SubnetAdministrator& sa, const CmWire& wire) {
  Json totals = Json::object(2);
  totals.add("qps_created", ledger.qps_created())
      .add("sends", traffic.sends)
      .add("inline_sends", traffic.inline_sends)
      .add("signalled_sends", traffic.signalled_sends)
      .add("zero_length_sends", traffic.zero_length_sends)
      .add("reads", traffic.reads)
      .add("doorbells", traffic.doorbells)
      .add("extended_sends", traffic.extended_sends)
      .add("path_migrations", traffic.path_migrations)
      .add("ack_timeouts", traffic.ack_timeouts)
      .add("retry_exceeded", traffic.retry_exceeded)
      .add("rnr_waits", traffic.rnr_waits)
      .add("sa_queries", sa.query_count())
      .add("sa_timeouts", sa.timeout_count())
      .add("sm_restarts", hardware.sm_restarts())
      .add("device_removals", fabric.device_removals)
      .add("qps_lost_with_device", ledger.qps_lost())
      .add("limit_refusals", ledger.quotas().refusals())
      .add("cm_messages_lost", wire.lost());
  for (size_t kind = 0; kind < kCmMessageNames.size(); ++kind) {
    totals.add(kCmMessageNames[kind], wire.sent(static_cast<CmMessageKind>(kind)));
  }
  return totals;
}

Json describe_calls(const Fabric& fabric) {
  Json calls = Json::object(2);
  for (size_t kind = 0; kind < kCallNames.size(); ++kind) {
    uint64_t sum = 0;
    for (const CallCounts& counts : fabric.calls.slots) sum += counts.of[kind];
    calls.add(kCallNames[kind], sum);
  }
  Json vectors = Json::object();
  for (int vector = 0; vector < kCompletionVectors; ++vector) {
    if (const uint64_t cqs = fabric.cqs_by_vector[vector]) vectors.add(std::to_string(vector), cqs);
  }
  return calls.add("cqs_by_vector", vectors);
}

Json describe_sa(const SubnetAdministrator& sa) {
  Json log = Json::array(3);
  for (const SubnetAdministrator::LogEntry& query : sa.log()) {
    Json entry = Json::object()
                     .add("sgid", gid_text(query.asked.sgid))
                     .add("dgid", gid_text(query.asked.dgid))
                     .add("result", query.error == 0           ? "ok"
                                    : query.error == ETIMEDOUT ? "timeout"
                                                               : "no-path");
    entry.add("service_id", query.asked.service_id);
    const std::optional<uint8_t> qos_class = query.asked.qos_class;
    log.add(qos_class ? entry.add("qos_class", *qos_class) : entry.add_null("qos_class"));
  }
  return Json::object(2)
      .add("state", up_or_down(sa.is_up()))
      .add("delay_ms", sa.delay().count())
      .add("log", log);
}

Json describe_cm(const Fabric& fabric, CmDevice& cm) {
  constexpr std::array<std::string_view, 4> kFaultNames{"none", "drop", "hold", "refuse"};
  Json held = Json::object();
  Json faults = Json::object();
  for (size_t index = 0; index < kCmMessageNames.size(); ++index) {
    const auto kind = static_cast<CmMessageKind>(index);
    held.add(kCmMessageNames[index], cm.wire().held(kind));
    faults.add(kCmMessageNames[index], kFaultNames.at(static_cast<size_t>(cm.wire().fault(kind))));
  }
  uint64_t on_iwarp = 0;
  Json listeners = Json::array(3);
  for (const auto& [handle, id] : cm.ids().all()) {
    if (id.state != CmId::State::kListening) continue;
    listeners.add(Json::object().add("host", host_name(id.host)).add("port", id.source.port()));
    if (id.listens_on_iwarp(fabric)) ++on_iwarp;
  }
  return Json::object(2)
      .add("ids", cm.ids().all().size())
      .add("held", held)
      .add("faults", faults)
      .add("listeners", listeners)
      .add("iwarp_listeners", on_iwarp);
}

}  // namespace

std::string status_json(const Fabric& fabric, const Hardware& hardware, const Ledger& ledger,
                        const SubnetAdministrator& sa, CmDevice& cm, const Ibacm& ibacm) {
  Traffic traffic = ledger.traffic_of_destroyed_qps();
  Json qps = Json::array(2);
  for (const auto& [process, account] : ledger.accounts()) {
    for (const auto& [holding, charge] : account.holdings) {
      if (holding.first != Resource::kQp) continue;
      const QpSlot& qp = fabric.qps[holding.second];
      const QpWord word = qp.word;
      traffic.add(qp);
      if (word.qpn != 0) qps.add(describe_qp(qp, word, account.pid));
    }
  }
  return Json::object(1)
             .add("profile", kProfileNames.at(static_cast<size_t>(fabric.profile)))
             .add("model", fabric.model().name)
             .add("hosts", describe_hosts(fabric, traffic))
             .add("totals", describe_totals(fabric, hardware, ledger, traffic, sa, cm.wire()))
             .add("calls", describe_calls(fabric))
             .add("sa", describe_sa(sa))
             .add("cm", describe_cm(fabric, cm))
             .add("ibacm", Json::object().add("connections", ibacm.connections()))
             .add("limits", describe_limits(ledger.quotas()))
             .add("qps", qps)
             .text() +
         '\n';
}

}  // namespace ibwsd::sim

#pragma once

#include <filesystem>
#include <optional>

#include "provider/support/result.hpp"
#include "tools/sim/common/descriptor.hpp"
#include "tools/sim/opensm/exchange.hpp"

namespace ibwsd::sim {

// The manager's end of the helper process that talks to OpenSM.
class OpenSmClient {
 public:
  OpenSmClient() = default;
  OpenSmClient(const OpenSmClient&) = delete;
  ~OpenSmClient();

  Status start(const std::filesystem::path& helper);

  int fd() const { return socket_.get(); }
  void send(const PathExchange& query);
  // Nothing if the helper has ended.
  std::optional<PathExchange> receive();

 private:
  std::filesystem::path directory_;
  Descriptor socket_;
  pid_t helper_ = -1;
};

}  // namespace ibwsd::sim

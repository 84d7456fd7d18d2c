#include "tools/sim/manager/manager.hpp"

#include <sys/mman.h>

#include "tools/sim/manager/status.hpp"

namespace ibwsd::sim {

std::unique_ptr<Manager> Manager::create(EventLoop& loop, const FabricSettings& settings) {
  Descriptor file(memfd_create("ibwsd-sim", MFD_CLOEXEC));
  if (!file || ftruncate(file.get(), kFabricFileBytes) != 0) return nullptr;
  FabricMapping fabric = map_fabric(file.get());
  if (!fabric) return nullptr;
  return std::unique_ptr<Manager>(new Manager(loop, settings, std::move(file), std::move(fabric)));
}

Manager::Manager(EventLoop& loop, const FabricSettings& settings, Descriptor file,
                 FabricMapping fabric)
    : file_(std::move(file)),
      fabric_(std::move(fabric)),
      ledger_(*fabric_, file_.get()),
      sa_(loop, *fabric_),
      cm_(loop, *fabric_, sa_, settings.cm_resend_interval) {
  fabric_->profile = settings.profile;
  fabric_->vendor_part_id = settings.vendor_part_id;
  for (PortId id = 0; id < kPorts; ++id) {
    Port& port = fabric_->ports[id];
    port.up = true;
    port.guid = settings.port_guids[id];
    // In decimal, a LID reads as host, then port.
    const auto lid = static_cast<uint16_t>((host_of(id) + 1) * 10 + rail_of(id) + 1);
    port.lid = settings.profile == Profile::kRoce ? 0 : lid;
  }
}

Manager::Response Manager::admit(pid_t pid) {
  const uint32_t process = ledger_.open_account(pid);
  if (process == 0) return {{.error = ENOMEM}};
  return {{.handle = process}, file_.get()};
}

Manager::Response Manager::handle(uint32_t process, const Request& request, Descriptor attachment) {
  Response response;
  Reply& reply = response.reply;
  const auto resource = static_cast<Resource>(request.subject);
  switch (request.operation) {
    case Operation::kAllocate:
      reply.handle = ledger_.allocate(process, resource, std::move(attachment));
      if (reply.handle == 0) reply.error = ENOMEM;
      break;
    case Operation::kRelease:
      ledger_.release(process, resource, static_cast<uint32_t>(request.argument));
      break;
    case Operation::kSignalChannel:
      response.attachment = ledger_.signal_channel(static_cast<uint32_t>(request.subject));
      break;
    case Operation::kOpenCm:
      reply.error = cm_.open(std::move(attachment), request.subject % kHosts);
      break;
    case Operation::kCmCommand:
      reply.error = cm_.execute(request, reply.payload);
      break;
    case Operation::kSetPort:
      reply.error = set_port(request.subject, request.argument != 0);
      break;
    case Operation::kSetSa:
      sa_.set_up(request.argument != 0);
      break;
    case Operation::kSetCmFault:
      reply.error = set_cm_fault(request);
      break;
    case Operation::kStatus:
      return status();
    default:
      reply.error = ENOSYS;
  }
  return response;
}

int Manager::set_port(uint64_t port, bool up) {
  if (port >= kPorts) return EINVAL;
  if (fabric_->ports[port].up.exchange(up) == up) return 0;
  ++fabric_->epoch;
  fabric_->port_events[fabric_->port_event_count % fabric_->port_events.size()] = {
      static_cast<PortId>(port), up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR};
  ++fabric_->port_event_count;
  ledger_.wake_all_processes();
  return 0;
}

int Manager::set_cm_fault(const Request& request) {
  if (request.subject >= kCmMessageNames.size()) return EINVAL;
  cm_.wire().set_fault(static_cast<CmMessageKind>(request.subject),
                       static_cast<CmFault>(request.argument),
                       read_value<uint32_t>(request.payload.bytes()));
  return 0;
}

Manager::Response Manager::status() {
  cm_.release_closed_files();
  const std::string text = status_json(*fabric_, ledger_, sa_, cm_);
  Descriptor file(memfd_create("ibwsd-sim-status", MFD_CLOEXEC));
  if (!file || pwrite(file.get(), text.data(), text.size(), 0) != std::ssize(text)) {
    return {{.error = ENOMEM}};
  }
  const int fd = file.get();
  return {{}, fd, std::move(file)};
}

}  // namespace ibwsd::sim

#pragma once

#include "tools/sim/manager/hardware.hpp"
#include "tools/sim/manager/ibacm.hpp"

namespace ibwsd::sim {

// The kernels and the subnet manager of one fabric: it carries out the processes' requests.
class Manager {
 public:
  struct Response {
    Reply reply;
    int attachment = -1;
    // Set if the attachment was made for this reply alone.
    Descriptor temporary;
  };

  // Null, with errno set, on failure.
  static std::unique_ptr<Manager> create(EventLoop& loop, const FabricSettings& settings);

  Response admit(pid_t pid);
  Response handle(uint32_t process, const Request& request, Descriptor attachment);
  void dismiss(uint32_t process) { ledger_.close_account(process); }

  SubnetAdministrator& sa() { return sa_; }
  Ibacm& ibacm() { return ibacm_; }

 private:
  Manager(EventLoop& loop, const FabricSettings& settings, Descriptor file, FabricMapping fabric);

  int inject_fault(const Request& request);
  Response status();

  Descriptor file_;
  FabricMapping fabric_;
  Ledger ledger_;
  SubnetAdministrator sa_;
  CmDevice cm_;
  Hardware hardware_;
  Ibacm ibacm_;
};

}  // namespace ibwsd::sim

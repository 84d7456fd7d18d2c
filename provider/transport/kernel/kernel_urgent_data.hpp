#pragma once

#include "provider/stream/carriers.hpp"
#include "provider/transport/kernel/anchor_fd.hpp"

namespace ibwsd {

// The urgent data of the socket that its owner's descriptor names at the time.
class KernelUrgentData final : public UrgentData {
 public:
  explicit KernelUrgentData(const AnchorFd& fd) : fd_(fd) {}
  KernelUrgentData(const KernelUrgentData&) = delete;

  bool may_arrive() override;
  bool is_announced() override;
  void take_if(std::byte value) override;
  bool set_inline(bool on) override;
  bool is_outstanding() override;
  void set_outstanding(bool outstanding) override;

 private:
  IoResult receive(std::byte& byte, int flags);

  const AnchorFd& fd_;
};

}  // namespace ibwsd

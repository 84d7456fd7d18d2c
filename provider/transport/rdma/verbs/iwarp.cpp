#include "provider/transport/rdma/verbs/iwarp.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <span>

#include "provider/support/log.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/transport/rdma/verbs/rdma_api.hpp"

namespace ibwsd {
namespace {

// It stays set, since chroot hides the devices from a process.
constinit std::atomic<bool> iwarp_seen = false;

struct DirectoryCloser {
  void operator()(DIR* directory) const { closedir(directory); }
};

bool verbs_lists_iwarp() {
  int count = 0;
  const DeviceList list(rdma.ibv_get_device_list(&count));
  return std::ranges::any_of(std::span(list.get(), list ? count : 0), [](const ibv_device* device) {
    return device->transport_type == IBV_TRANSPORT_IWARP;
  });
}

// The file reads "4: RNIC" for an iWARP device.
bool is_rnic(const std::string& node_type_file) {
  const PrivateFd file(open(node_type_file.c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 8> text{};
  int type = IBV_NODE_UNKNOWN;
  if (file && read(file.get(), text.data(), text.size()) > 0) {
    std::from_chars(text.data(), text.data() + text.size(), type);
  }
  return type == IBV_NODE_RNIC;
}

// libibverbs omits a device whose driver library or device file is missing. The kernel's connection
// manager listens on it all the same.
bool sysfs_lists_iwarp() {
  const char* sysfs = rdma.ibv_get_sysfs_path != nullptr ? rdma.ibv_get_sysfs_path() : "/sys";
  const std::string path = concat(sysfs, "/class/infiniband/");
  const std::unique_ptr<DIR, DirectoryCloser> devices(opendir(path.c_str()));
  while (const dirent* device = devices ? readdir(devices.get()) : nullptr) {
    if (is_rnic(path + device->d_name + "/node_type")) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool host_has_iwarp() {
  if (!iwarp_seen && (sysfs_lists_iwarp() || verbs_lists_iwarp())) {
    iwarp_seen = true;
  }
  return iwarp_seen;
}

}  // namespace ibwsd

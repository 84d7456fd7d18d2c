#include "preload/manifest.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include <fcntl.h>
#include <cstring>
#include "preload/adoption.hpp"
#include "preload/entry.hpp"
#include "provider/support/settings.hpp"
#include "provider/support/shared_memory.hpp"
#include "provider/support/unique_fd.hpp"
#include "provider/transport/wire.hpp"

namespace ibwsd {
namespace {

constexpr size_t kFirstArena = 2;

// The entries of one socket follow each other.
struct Entry {
  int fd;
  uint32_t arena;  // An index into the manifest's descriptors.
  uint32_t slot;
  uint32_t waits;  // The socket stays on the kernel until the program has read this.
};
// It comes first, and tells a manifest from whatever else a stale variable names.
constexpr Entry kHeader{-1, 0x44535749, kWireVersion, 0};

std::vector<OwnerRecord> make_records(std::span<const InheritedSocket> sockets, size_t held) {
  const auto lacks_one = [](const InheritedSocket& each) {
    const SocketLock lock(*each.file->socket);
    return each.file->socket->ownership.needs_record();
  };
  const size_t needed = std::ranges::count_if(sockets, lacks_one);
  return needed > 0 ? OwnerRecord::create(needed, held) : std::vector<OwnerRecord>();
}

// False if the socket cannot be listed.
bool list_socket(const InheritedSocket& inherited, std::vector<OwnerRecord>& records,
                 std::vector<int>& descriptors, std::vector<Entry>& entries) {
  Socket& socket = *inherited.file->socket;
  const SocketLock lock(socket);
  const std::optional<Provenance> provenance = socket.offload.provenance();
  if (!provenance || socket.strangers.have_tickets() ||
      descriptors.size() == Manifest::kMostDescriptors) {
    return false;
  }
  OwnerRecord* record = socket.ownership.add_holder(records);
  if (record == nullptr) {
    return false;
  }
  if (record->identity().inode == 0) {
    record->identity() = {socket.anchor.inode(), *provenance};
  }
  auto arena =
      std::find(descriptors.begin() + kFirstArena, descriptors.end(), record->arena().fd());
  arena = arena != descriptors.end() ? arena : descriptors.insert(arena, record->arena().fd());
  const bool waits = inherited.is_standard();
  record->count_waiter(waits ? 1 : 0);
  for (const int fd : inherited.descriptors) {
    entries.push_back({fd, static_cast<uint32_t>(arena - descriptors.begin()),
                       static_cast<uint32_t>(record->slot()), waits});
  }
  return true;
}

constinit std::atomic<bool> has_inherited_sockets = false;

std::vector<Entry> read_entries(int list) {
  struct stat status {};
  fstat(list, &status);
  std::vector<Entry> entries(std::min<size_t>(status.st_size / sizeof(Entry), kMaxDescriptors));
  const ssize_t size = pread(list, entries.data(), entries.size() * sizeof(Entry), 0);
  entries.resize(std::max<ssize_t>(size, 0) / sizeof(Entry));
  const bool is_manifest =
      !entries.empty() && std::memcmp(entries.data(), &kHeader, sizeof kHeader) == 0;
  entries.erase(entries.begin(), is_manifest ? entries.begin() + 1 : entries.end());
  return entries;
}

bool names_socket(int fd, uint64_t inode) {
  struct stat status {};
  return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) && status.st_ino == inode;
}

}  // namespace

Manifest Manifest::write(std::span<const InheritedSocket> sockets, std::vector<Returning>& rest) {
  size_t size = sizeof kHeader;
  for (const InheritedSocket& each : sockets) {
    size += each.descriptors.size() * sizeof(Entry);
  }
  // With its pages in place, writing the list cannot fail once the holder is counted.
  Manifest manifest{std::vector<int>(kFirstArena),
                    PrivateFd(memfd_create("ibwsd-manifest", MFD_CLOEXEC))};
  const bool has_list = SharedMemory::largest_up_to(size) == size &&
                        fallocate(manifest.list.get(), 0, 0, static_cast<off_t>(size)) == 0;
  const size_t held = Descriptors::of_tracked_sockets().size();
  std::vector<Entry> entries{kHeader};
  entries.reserve(size / sizeof(Entry));
  Descriptors::while_locked([&] {
    std::vector<OwnerRecord> records = make_records(sockets, held);
    for (const InheritedSocket& each : sockets) {
      if (!has_list || !list_socket(each, records, manifest.descriptors, entries)) {
        rest.push_back(each.returning());
      } else if (each.is_standard()) {
        // The loader and other libraries' constructors may print before the program knows of it.
        rest.push_back({each.file, Teardown::Use::kBrief});
      }
    }
  });
  if (entries.size() == 1 ||
      pwrite(manifest.list.get(), entries.data(), entries.size() * sizeof(Entry), 0) < 0) {
    return {};
  }
  manifest.descriptors[0] = manifest.list.get();
  manifest.descriptors[1] = OwnerRecord::event_fd();
  return manifest;
}

void withdraw_manifest(std::span<const int> descriptors) {
  const std::vector<Entry> entries = read_entries(descriptors[0]);
  for (size_t index = kFirstArena; index < descriptors.size(); ++index) {
    const auto arena = OwnerArena::borrow(descriptors[index]);
    for (auto entry = entries.begin(); arena && entry != entries.end(); ++entry) {
      const bool repeats = entry != entries.begin() && entry[-1].arena == entry->arena &&
                           entry[-1].slot == entry->slot;
      if (entry->arena == index && !repeats) {
        OwnerRecord record(arena, entry->slot);
        record.count_waiter(entry->waits != 0 ? -1 : 0);
        record.drop_holder();
      }
    }
  }
}

void adopt_inherited_sockets(std::span<const int> descriptors) {
  const std::vector<Entry> entries =
      descriptors.size() > kFirstArena ? read_entries(descriptors[0]) : std::vector<Entry>();
  if (entries.empty()) {
    return;
  }
  close(descriptors[0]);
  load_settings();
  // One that has to stay where it is must still not reach a later program.
  for (const int fd : descriptors.subspan(1)) {
    fcntl(fd, F_SETFD, FD_CLOEXEC);
  }
  OwnerRecord::join_family(PrivateFd(descriptors[1]));
  std::vector<std::shared_ptr<OwnerArena>> arenas(kFirstArena);
  for (const int fd : descriptors.subspan(kFirstArena)) {
    arenas.push_back(OwnerArena::open(PrivateFd(fd)));
  }
  Adoption adoption;
  for (auto next = entries.begin(); next != entries.end();) {
    const Entry first = *next;
    const bool known = first.arena < arenas.size() && arenas[first.arena] &&
                       first.slot < arenas[first.arena]->slots();
    if (!known) {
      ++next;
      continue;
    }
    OwnerRecord record = OwnerRecord::inherit(arenas[first.arena], first.slot);
    std::vector<int> held;
    for (; next != entries.end() && next->arena == first.arena && next->slot == first.slot;
         ++next) {
      if (names_socket(next->fd, record.identity().inode)) {
        held.push_back(next->fd);
      }
    }
    record.count_waiter(first.waits != 0 ? -1 : 0);
    if (held.empty()) {
      record.drop_holder();
    } else {
      adoption.adopt(held, record.identity().provenance,
                     [&](Socket& socket) { socket.ownership.inherit(record); });
      has_inherited_sockets = true;
    }
  }
}

void before_wait_on_unknown_set() {
  if (!has_inherited_sockets.load(std::memory_order_relaxed) || this_thread.inside ||
      !Descriptors::belong_to_this_process() || !has_inherited_sockets.exchange(false)) {
    return;
  }
  enter([] {
    const std::vector<Pin> files = Descriptors::pin_all();
    std::vector<Returning> shared;
    for (const Pin& file : files) {
      if (file.tracked_socket() != nullptr && file->socket->ownership.owned_elsewhere()) {
        shared.push_back({file, Teardown::Use::kPossible});
      }
    }
    return_to_kernel(shared);
  });
}

}  // namespace ibwsd

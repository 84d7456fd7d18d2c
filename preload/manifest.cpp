#include "preload/manifest.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>

#include <fcntl.h>
#include <cstring>
#include "preload/adoption.hpp"
#include "preload/dormant_sockets.hpp"
#include "preload/entry.hpp"
#include "preload/lifecycle.hpp"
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

// A manifest that is being written.
struct Draft {
  bool is_full() const { return descriptors.size() == Manifest::kMostDescriptors; }

  // The record counts the new program already.
  void add(OwnerRecord& record, std::span<const int> numbers, bool waits) {
    auto arena =
        std::find(descriptors.begin() + kFirstArena, descriptors.end(), record.arena().fd());
    arena = arena != descriptors.end() ? arena : descriptors.insert(arena, record.arena().fd());
    record.count_waiter(waits ? 1 : 0);
    for (const int fd : numbers) {
      entries.push_back({fd, static_cast<uint32_t>(arena - descriptors.begin()),
                         static_cast<uint32_t>(record.slot()), waits});
    }
  }

  std::vector<int> descriptors = std::vector<int>(kFirstArena);
  std::vector<Entry> entries{kHeader};
};

bool lacks_record(const InheritedSocket* inherited) {
  const SocketLock lock(*inherited->file->socket);
  return inherited->file->socket->ownership.needs_record();
}

// These two give false if the socket cannot be listed.
bool list_socket(const InheritedSocket& inherited, std::vector<OwnerRecord>& records,
                 Draft& draft) {
  Socket& socket = *inherited.file->socket;
  const SocketLock lock(socket);
  const std::optional<Provenance> provenance = socket.offload.provenance();
  if (!provenance || socket.strangers.has_own_ticket() || draft.is_full()) {
    return false;
  }
  OwnerRecord* record = socket.ownership.add_holder(records);
  if (record == nullptr) {
    return false;
  }
  if (record->identity().inode == 0) {
    record->identity() = {socket.anchor.inode(), *provenance};
  }
  draft.add(*record, inherited.descriptors, inherited.is_standard());
  return true;
}

bool list_dormant_socket(int fd, Draft& draft) {
  return !draft.is_full() && DormantSockets::with_record(fd, [&](OwnerRecord& record) {
    if (record.bar() != IBWSD_REASON_NONE) {
      return false;
    }
    record.add_holder();
    draft.add(record, std::span(&fd, 1), false);
    return true;
  });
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

}  // namespace

Manifest Manifest::write(Inheritance& inheritance, std::vector<Returning>& rest) {
  size_t count = 1 + inheritance.dormant.size();
  for (const InheritedSocket& each : inheritance.sockets) {
    count += each.descriptors.size();
  }
  // With its pages in place, writing the list cannot fail once the holder is counted.
  const size_t size = count * sizeof(Entry);
  PrivateFd list(memfd_create("ibwsd-manifest", MFD_CLOEXEC));
  const bool has_list = SharedMemory::largest_up_to(size) == size &&
                        fallocate(list.get(), 0, 0, static_cast<off_t>(size)) == 0;
  Draft draft;
  draft.entries.reserve(count);
  std::erase_if(inheritance.dormant,
                [&](int fd) { return has_list && list_dormant_socket(fd, draft); });
  inheritance.adopt_dormant();
  Descriptors::while_locked([&] {
    // Most have had a record since an earlier program, and so are locked only once.
    std::vector<OwnerRecord> records;
    std::vector<const InheritedSocket*> unlisted;
    const auto list_or = [&](const InheritedSocket& each, auto otherwise) {
      if (!has_list || !list_socket(each, records, draft)) {
        otherwise();
      } else if (each.is_standard()) {
        // The loader and other libraries' constructors may print before the program knows of it.
        rest.push_back({each.file, Teardown::Use::kBrief});
      }
    };
    for (const InheritedSocket& each : inheritance.sockets) {
      list_or(each, [&] { unlisted.push_back(&each); });
    }
    records = Descriptors::make_records(std::ranges::count_if(unlisted, lacks_record));
    for (const InheritedSocket* each : unlisted) {
      list_or(*each, [&] { rest.push_back(each->returning()); });
    }
  });
  if (draft.entries.size() == 1 ||
      pwrite(list.get(), draft.entries.data(), draft.entries.size() * sizeof(Entry), 0) < 0) {
    return {};
  }
  draft.descriptors[0] = list.get();
  draft.descriptors[1] = OwnerRecord::event_fd();
  return {std::move(draft.descriptors), std::move(list)};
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
  DormantSockets::reserve(entries.size());
  Adoption adoption;
  std::vector<int> numbers;
  for (auto next = entries.begin(); next != entries.end();) {
    const Entry first = *next;
    const bool known = first.arena < arenas.size() && arenas[first.arena] &&
                       first.slot < arenas[first.arena]->slots();
    if (!known) {
      ++next;
      continue;
    }
    OwnerRecord record = OwnerRecord::inherit(arenas[first.arena], first.slot);
    for (numbers.clear();
         next != entries.end() && next->arena == first.arena && next->slot == first.slot; ++next) {
      numbers.push_back(next->fd);
    }
    if (first.waits != 0) {
      record.count_waiter(-1);
    }
    // stdio may use a standard descriptor without a call that would adopt its socket.
    if (numbers.size() == 1 && first.fd > STDERR_FILENO && Descriptors::is_free(first.fd)) {
      DormantSockets::add(first.fd, std::move(record));
    } else {
      adoption.inherit(numbers, record);
    }
  }
  has_inherited_sockets = true;
}

void before_wait_on_unknown_set() {
  if (!has_inherited_sockets.load(std::memory_order_relaxed) || this_thread.inside ||
      !Descriptors::belong_to_this_process() || !has_inherited_sockets.exchange(false)) {
    return;
  }
  enter(return_sockets_owned_elsewhere);
}

}  // namespace ibwsd

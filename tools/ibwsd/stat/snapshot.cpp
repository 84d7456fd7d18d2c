#include "tools/ibwsd/stat/snapshot.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>

#include "provider/stats/mapping.hpp"
#include "provider/support/log.hpp"

namespace ibwsd::stats {
namespace {

// Reading a file that can shrink may give SIGBUS, and reading its holes would fill them.
size_t safe_size(int fd, const struct stat& status) {
  constexpr size_t kBlock = 512;
  struct statfs system {};
  const int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstatfs(fd, &system) != 0 ||
      system.f_type != TMPFS_MAGIC) {
    return 0;
  }
  return std::min(
      {static_cast<size_t>(status.st_size), status.st_blocks * kBlock, kMostRecords * kRecordSize});
}

// A writer that is stopped in mid-change never finishes. The mixture of before and after is then
// the best that there is, and whoever prints it trusts no field.
Row read_record(const Record& record, size_t index) {
  constexpr int kMostTries = 100;
  Row row{.record = index};
  for (int tries = 0; tries < kMostTries; ++tries) {
    const uint64_t before = record.sequence.load(std::memory_order_acquire);
    row.shown = record.description;
    std::ranges::transform(record.counts, row.counts.begin(), &Counter::get);
    std::atomic_thread_fence(std::memory_order_acquire);
    if (before % 2 == 0 && record.sequence.load(std::memory_order_relaxed) == before) {
      break;
    }
  }
  return row;
}

}  // namespace

Directions<uint64_t> link_bytes(const Counts& counts) {
  Directions<uint64_t> sum;
  for (size_t kind = 0; kind < kLinkKinds; ++kind) {
    sum.sent += counts[kSent + kind];
    sum.received += counts[kReceived + kind];
  }
  return sum;
}

Directions<uint64_t> Row::bytes() const {
  const auto on_links = link_bytes(counts);
  const auto on_kernel = kernel_bytes.value_or(Directions<uint64_t>{});
  return {on_links.sent + on_kernel.sent, on_links.received + on_kernel.received};
}

Result<Snapshot> read_table(int fd) {
  struct stat status {};
  const size_t count = fstat(fd, &status) == 0 ? safe_size(fd, status) / kRecordSize : 0;
  const Mapping mapping(fd, 0, count * kRecordSize, PROT_READ);
  const auto* header = reinterpret_cast<const Header*>(mapping.bytes().data());
  if (header == nullptr || header->magic != kMagic) {
    return make_error(EINVAL, "it is not a table");
  }
  if (header->version != kVersion) {
    return make_error(EPROTONOSUPPORT, concat("its table has version ", header->version,
                                              ", and this ibwsd reads version ", kVersion));
  }

  Snapshot snapshot{.table = status.st_ino, .owner = header->owner};
  for (uint8_t outcome = 0; const Counter& counter : header->closed) {
    if (const uint64_t closed = counter.get(); closed > 0) {
      snapshot.closed[outcome] = closed;
    }
    ++outcome;
  }
  const std::span records(reinterpret_cast<const Record*>(header + 1), count - 1);
  for (size_t index = 0; index < records.size(); ++index) {
    Row row = read_record(records[index], index);
    for (size_t i = 0; i < kCounts; ++i) {
      snapshot.totals[i] += row.counts[i];
      row.counts[i] -= std::min(row.shown.counts_at_start[i], row.counts[i]);
    }
    if (row.shown.open != 0) {
      snapshot.rows.push_back(row);
    }
  }
  return snapshot;
}

}  // namespace ibwsd::stats

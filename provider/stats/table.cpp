#include "provider/stats/table.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <vector>

#include "provider/stats/mapping.hpp"
#include "provider/stats/summary_line.hpp"
#include "provider/support/cancellation.hpp"
#include "provider/support/mutex.hpp"

namespace ibwsd::stats {
namespace {

// A file in memory, which goes with its process however that ends. It grows in pieces, since
// records must not move.
class Table {
 public:
  Header& header() const { return *reinterpret_cast<Header*>(pieces_.front().bytes().data()); }

  Record* take() {
    if (free_.empty() && !grow()) {
      return nullptr;
    }
    Record* record = free_.back();
    free_.pop_back();
    return record;
  }

  void give_back(Record* record) { free_.push_back(record); }

 private:
  ino_t inode_now() const {
    struct stat status {};
    return fstat(file_.get(), &status) == 0 ? status.st_ino : 0;
  }

  bool create() {
    if (descriptors_are_scarce()) {
      return false;
    }
    file_ = PrivateFd(memfd_create(kTableName, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    inode_ = inode_now();
    // A reader maps the file, and would get SIGBUS if that could shrink.
    if (fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0 ||
        fchmod(file_.get(), S_IRUSR) != 0) {
      file_ = {};
    }
    return static_cast<bool>(file_);
  }

  bool grow() {
    constexpr size_t kLargestPiece = 256 << 10;
    const NoCancellation no_cancellation;
    const size_t piece = size_ == 0 ? getpagesize() : std::min(size_, kLargestPiece);
    // Past this limit the program would get SIGXFSZ.
    rlimit limit{};
    getrlimit(RLIMIT_FSIZE, &limit);
    // A raw system call may have closed the descriptor, and its number be the program's by now.
    if (size_ + piece > std::min<size_t>(limit.rlim_cur, kMostRecords * kRecordSize) ||
        (!file_ && !create()) || inode_now() != inode_ ||
        fallocate(file_.get(), 0, static_cast<off_t>(size_), static_cast<off_t>(piece)) != 0) {
      return false;
    }
    Mapping mapping(file_.get(), size_, piece, PROT_READ | PROT_WRITE);
    if (mapping.bytes().empty()) {
      return false;
    }
    // Room for all, so that giving one back cannot fail.
    free_.reserve((size_ + piece) / kRecordSize);
    const std::span<std::byte> bytes = pieces_.emplace_back(std::move(mapping)).bytes();
    const size_t first = size_ == 0 ? sizeof(Header) : 0;
    for (size_t end = piece; end > first; end -= kRecordSize) {
      free_.push_back(reinterpret_cast<Record*>(&bytes[end - kRecordSize]));
    }
    if (std::exchange(size_, size_ + piece) == 0) {
      header().version = kVersion;
      header().owner = getpid();
      std::atomic_ref(header().magic).store(kMagic, std::memory_order_release);
      summary_line_ = send_to_summary(file_.get());
    }
    return true;
  }

  PrivateFd file_;
  ino_t inode_ = 0;
  size_t size_ = 0;
  std::vector<Mapping> pieces_;
  std::vector<Record*> free_;
  PrivateFd summary_line_;
};

constinit Mutex slots_mutex{LockRank::kStatsTable};
constinit Table* own_table GUARDED_BY(slots_mutex) = nullptr;
constinit uint32_t table_generation = 0;

}  // namespace

void Slot::acquire() {
  release();
  const Guard guard(slots_mutex);
  try {
    own_table = own_table != nullptr ? own_table : new Table;
    record_ = own_table->take();
    generation_ = table_generation;
  } catch (const std::bad_alloc&) {
    // The connection works without a record.
  }
}

void Slot::release() {
  if (Record* record = std::exchange(record_, nullptr);
      record != nullptr && generation_ == table_generation) {
    const Guard guard(slots_mutex);
    own_table->give_back(record);
  }
}

void Slot::count_closed(uint8_t outcome) const {
  const Guard guard(slots_mutex);
  own_table->header().closed[outcome].add(1);
}

void before_fork() NO_THREAD_SAFETY_ANALYSIS {
  slots_mutex.lock();
}

void after_fork(bool in_child) NO_THREAD_SAFETY_ANALYSIS {
  in_child ? slots_mutex.reset() : slots_mutex.unlock();
}

void forget_after_fork() {
  const Guard guard(slots_mutex);
  ++table_generation;
  delete std::exchange(own_table, nullptr);
}

}  // namespace ibwsd::stats

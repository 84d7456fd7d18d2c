#include "tools/sim/adapter/inbox.hpp"

#include <sys/mman.h>

namespace ibwsd::sim {
namespace {

uint64_t first_stamp_of(uint64_t inbox) {
  constexpr uint64_t kGoldenRatio = 0x9e37'79b9'7f4a'7c15;
  const auto now = static_cast<uint64_t>(Clock::now().time_since_epoch().count());
  // The top bits keep the count from ever reaching zero, which is what fresh memory holds.
  return ((now + inbox) * kGoldenRatio >> 2) | uint64_t{1} << 62;
}

}  // namespace

InboxWindow::InboxWindow(Process& process, uint64_t inbox) : process_(process), inbox_(inbox) {
  std::vector<std::byte*>& spares = process.spare_inbox_windows;
  std::byte* spare = spares.empty() ? nullptr : spares.back();
  void* memory = mmap(spare, kInboxBytes, PROT_READ | PROT_WRITE,
                      MAP_SHARED | (spare != nullptr ? MAP_FIXED : 0),
                      process.session().fabric_file(), static_cast<off_t>(inbox_offset(inbox)));
  if (memory == MAP_FAILED) return;
  if (spare != nullptr) spares.pop_back();
  madvise(memory, kInboxBytes, MADV_DONTDUMP);
  base_ = static_cast<std::byte*>(memory);
}

InboxWindow::~InboxWindow() {
  if (base_ == nullptr) return;
  constexpr int kBlank = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  if (mmap(base_, kInboxBytes, PROT_READ, kBlank, -1, 0) == MAP_FAILED) return;
  try {
    process_.spare_inbox_windows.push_back(base_);
  } catch (const std::bad_alloc&) {
    // Only address space is lost.
  }
}

InboxReader::InboxReader(Process& process) : InboxWindow(process, ++process.fabric().inboxes_made) {
  if (!mapped()) return;
  cursor_ = chunk(0);
  stamp_ = control().first_stamp = first_stamp_of(inbox());
}

void InboxReader::enter_chunk(size_t index) {
  cursor_ = chunk(index % kChunks);
  ++stamp_;
  control().chunks_read.store(++chunks_read_, std::memory_order_release);
}

InboxWriter::InboxWriter(Process& process, uint64_t inbox) : InboxWindow(process, inbox) {
  if (!mapped()) return;
  cursor_ = chunk(0);
  chunk_end_ = cursor_ + kChunkBytes;
  stamp_ = control().first_stamp;
}

bool InboxWriter::start_chunk() {
  // An inbox that its reader has freed reads as zeroes.
  const uint64_t read =
      std::max(control().chunks_read.load(std::memory_order_acquire), chunks_reclaimed_);
  const auto still_in_use = chunks_in_use_.begin() + static_cast<long>(read - chunks_reclaimed_);
  free_chunks_.insert(free_chunks_.end(), chunks_in_use_.begin(), still_in_use);
  chunks_in_use_.erase(chunks_in_use_.begin(), still_in_use);
  chunks_reclaimed_ = read;

  if (chunks_in_use_.size() == kChunks) return false;
  if (free_chunks_.empty()) free_chunks_.push_back(static_cast<uint16_t>(chunks_in_use_.size()));
  const uint16_t index = free_chunks_.back();
  chunks_in_use_.push_back(index);
  free_chunks_.pop_back();

  publish({.key = index, .kind = PacketKind::kNextChunk});
  cursor_ = chunk(index);
  chunk_end_ = cursor_ + kChunkBytes;
  return true;
}

}  // namespace ibwsd::sim

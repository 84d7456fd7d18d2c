#include "preload/staging_pipe.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace ibwsd {
namespace {

constinit std::array<std::atomic<StagingPipe*>, 16> spares{};

}  // namespace

StagingPipe::Lease StagingPipe::acquire() {
  for (auto& spare : spares) {
    if (StagingPipe* found = spare.exchange(nullptr)) {
      return Lease(found);
    }
  }
  auto made = std::make_unique_for_overwrite<StagingPipe>();
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) {
    return nullptr;
  }
  made->reading_ = PrivateFd(ends[0]);
  made->writing_ = PrivateFd(ends[1]);
  return Lease(made.release());
}

void StagingPipe::GiveBack::operator()(StagingPipe* pipe) const {
  for (auto& spare : spares) {
    if (StagingPipe* none = nullptr; spare.compare_exchange_strong(none, pipe)) {
      return;
    }
  }
  delete pipe;
}

void StagingPipe::forget_after_fork() {
  for (auto& spare : spares) {
    delete spare.exchange(nullptr);
  }
}

IoResult StagingPipe::put(int pipe, std::span<std::byte> bytes) {
  const ssize_t staged = write(writing_.get(), bytes.data(), bytes.size());
  if (staged < 0) {
    return -errno;
  }
  const ssize_t moved = splice(reading_.get(), nullptr, pipe, nullptr, staged, SPLICE_F_NONBLOCK);
  const IoResult result = moved >= 0 ? moved : -errno;
  if (moved < staged) {
    empty(bytes.first(staged).subspan(std::max<ssize_t>(moved, 0)));
  }
  return result;
}

IoResult StagingPipe::take(int pipe, size_t most) {
  const ssize_t staged = splice(pipe, nullptr, writing_.get(), nullptr, most, SPLICE_F_NONBLOCK);
  if (staged < 0) {
    return -errno;
  }
  empty(buffer(staged));
  return staged;
}

// A read ends with each packet, if the bytes come from a pipe with O_DIRECT.
void StagingPipe::empty(std::span<std::byte> room) {
  while (!room.empty()) {
    const ssize_t got = read(reading_.get(), room.data(), room.size());
    if (got <= 0) {
      return;
    }
    room = room.subspan(got);
  }
}

}  // namespace ibwsd

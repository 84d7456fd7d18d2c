#include "preload/descriptors.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "preload/allocator.hpp"
#include "preload/dormant_sockets.hpp"
#include "preload/entry.hpp"
#include "preload/epoll_set.hpp"
#include "preload/fork_handlers.hpp"
#include "preload/provisional_sockets.hpp"
#include "preload/withdrawal.hpp"

namespace ibwsd {
namespace {

constinit Mutex table_mutex{LockRank::kDescriptorTable};
constinit Mutex free_mutex{LockRank::kFreeFiles};
constinit OpenFile* free_files GUARDED_BY(free_mutex) = nullptr;
constinit std::atomic<pid_t> owner = 0;
// These two spare most calls a getpid. The first is on a page that any kind of fork wipes.
constinit std::atomic<bool*> not_forked = nullptr;
constinit std::atomic<bool> memory_is_shared = false;

void note_not_forked() {
  if (not_forked == nullptr) {
    void* page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED || madvise(page, 1, MADV_WIPEONFORK) != 0) {
      return;
    }
    not_forked = static_cast<bool*>(page);
  }
  *not_forked = true;
}

OpenFile& new_file() {
  const Guard guard(free_mutex);
  return free_files != nullptr ? *std::exchange(free_files, free_files->next) : *new OpenFile;
}

}  // namespace

bool Descriptors::owned_here() {
  const bool* mark = not_forked;
  return (mark != nullptr && *mark && !memory_is_shared) || (owner != 0 && owner == getpid());
}

bool Descriptors::belong_to_this_process() {
  return !Withdrawal::complete() && (owner == 0 || owned_here());
}

bool Descriptors::are_borrowed() {
  const bool* mark = not_forked;
  return memory_is_shared && mark != nullptr && *mark && !Withdrawal::complete() &&
         owner != getpid();
}

void Descriptors::note_change_by_child(unsigned first, unsigned last) {
  if (first <= last && !this_thread.inside && are_borrowed()) {
    this_thread.changed_by_child |=
        (~uint64_t{0} << std::min(first, 63U)) & (~uint64_t{0} >> (63 - std::min(last, 63U)));
  }
}

bool Descriptors::look_up_change_by_child(int fd) {
  this_thread.changed_by_child = owned_here() ? 0 : this_thread.changed_by_child;
  return has_child_changed(fd);
}

bool Descriptors::take_new() {
  return !Withdrawal::begun() && !memory_is_scarce();
}

void Descriptors::before_sharing_memory() {
  own();
  memory_is_shared = true;
}

void Descriptors::each_file(auto visit) {
  for (int fd = 0; fd < end_; ++fd) {
    if (OpenFile* file = peek(fd);
        file != nullptr && !is_placeholder(file) && file->descriptors.front() == fd) {
      visit(*file);
    }
  }
}

void Descriptors::mark_dormant(int fd) {
  if (dormant_ == nullptr) {
    dormant_ = new OpenFile;
  }
  const Guard guard(table_mutex);
  slot(fd) = dormant_;
  end_ = std::max(end_.load(), fd + 1);
}

void Descriptors::unmark_dormant(int fd) {
  const Guard guard(table_mutex);
  if (is_dormant(fd)) {
    slot(fd) = nullptr;
  }
}

bool Descriptors::replace_placeholder(int fd) {
  is_dormant(fd) ? DormantSockets::adopt(fd) : ProvisionalSockets::promote(fd);
  const OpenFile* file = peek(fd);
  return file == nullptr || !is_placeholder(file);
}

bool Descriptors::add_provisional(int fd, OpenFile& file, const std::atomic<int>& objections) {
  if (fd >= kMaxDescriptors || owner == 0 || !take_new()) {
    return false;
  }
  const Guard guard(table_mutex);
  if (objections != 0 || peek(fd) != nullptr || Withdrawal::begun()) {
    return false;
  }
  slot(fd).store(&file, std::memory_order_release);
  ++provisional_count_;
  if (fd >= end_) {
    end_ = fd + 1;
  }
  return true;
}

// The lock is taken once, to wait for a socket that is being added.
void Descriptors::each_provisional(void (*visit)(int fd)) {
  Lock lock(table_mutex);
  const int end = provisional_count_ > 0 ? end_.load() : 0;
  lock.unlock();
  for (int fd = 0; fd < end; ++fd) {
    if (provisional_file(fd) != nullptr) {
      visit(fd);
    }
  }
}

void Descriptors::replace_provisional(int fd, OpenFile& file) {
  file.descriptors.reserve(1);
  const Guard guard(table_mutex);
  ++file.pins;
  enter_slot(fd, file);
  --provisional_count_;
}

void Descriptors::remove_provisional(int fd) {
  const Guard guard(table_mutex);
  slot(fd).store(nullptr, std::memory_order_release);
  --provisional_count_;
}

std::vector<Pin> Descriptors::pin_all() {
  DormantSockets::adopt_all();
  ProvisionalSockets::promote_all();
  return pin_all_but_dormant();
}

std::vector<Pin> Descriptors::pin_all_but_dormant() {
  std::vector<Pin> pins;
  const Guard guard(table_mutex);
  each_file([&](OpenFile& file) { pins.emplace_back(&file)->pins++; });
  return pins;
}

std::vector<int> Descriptors::descriptors_of(const OpenFile& file) {
  const Guard guard(table_mutex);
  return file.descriptors;
}

bool Descriptors::is_tracked_socket(int fd) {
  const OpenFile* file = peek(fd);
  return file != nullptr &&
         (is_placeholder(file) || (file->socket && !file->socket->passthrough()));
}

std::vector<int> Descriptors::of_tracked_sockets() {
  std::vector<int> found;
  const Guard guard(table_mutex);
  for (int fd = 0; fd < end_; ++fd) {
    if (is_tracked_socket(fd)) {
      found.push_back(fd);
    }
  }
  return found;
}

bool Descriptors::has_tracked_socket() {
  const Guard guard(table_mutex);
  for (int fd = 0; fd < end_; ++fd) {
    if (is_tracked_socket(fd)) {
      return true;
    }
  }
  return false;
}

std::vector<OwnerRecord> Descriptors::make_records(size_t count) {
  if (count == 0) {
    return {};
  }
  size_t held = 0;
  for (int fd = 0; fd < end_; ++fd) {
    held += is_tracked_socket(fd) ? 1 : 0;
  }
  try {
    return OwnerRecord::create(count, held);
  } catch (const std::bad_alloc&) {
    return {};
  }
}

void Descriptors::while_locked(const std::function<void()>& task) {
  const Guard guard(table_mutex);
  task();
}

void Descriptors::note_change(OpenFile& file) {
  file.last_change = ++changes_;
  file.inheritable.store(-1, std::memory_order_relaxed);
}

void Descriptors::enter_slot(int fd, OpenFile& file) {
  file.descriptors.push_back(fd);
  note_change(file);
  slot(fd) = &file;
  end_ = std::max(end_.load(), fd + 1);
}

// The file may have been put to a new use meanwhile, so the slot is read again before its count.
uint64_t Descriptors::inode_since(int fd, uint64_t changes) {
  const OpenFile* file = peek(fd);
  const uint64_t inode = file != nullptr && !is_placeholder(file) ? file->inode.load() : 0;
  return inode != 0 && peek(fd) == file && file->last_change <= changes ? inode : 0;
}

// A dormant socket has come through exec.
bool Descriptors::is_known_inheritable(int fd) {
  const OpenFile* file = peek(fd);
  return file != nullptr && (file == dormant_ ? file->last_change == 0 : file->inheritable == fd);
}

void Descriptors::note_inheritable(int fd, uint64_t changes) {
  const Guard guard(table_mutex);
  if (OpenFile* file = peek(fd);
      file != nullptr && !is_placeholder(file) && file->last_change <= changes) {
    file->inheritable = fd;
  }
}

void Descriptors::forget_flags(unsigned first, unsigned last) {
  const Guard guard(table_mutex);
  for (unsigned fd = first; fd <= last && fd < static_cast<unsigned>(end_); ++fd) {
    if (OpenFile* file = peek(static_cast<int>(fd))) {
      note_change(*file);
    }
  }
}

void Descriptors::drop_stale(int fd) {
  if (peek(fd) == nullptr || ProvisionalSockets::remove(fd)) {
    return;
  }
  if (const Pin stale = pin(fd); stale && stale->socket && descriptors_of(*stale).size() == 1) {
    stale->socket->driver.use_descriptor(-1);
  }
  remove(fd, Number::kClosed);
}

void Descriptors::join_epoll_set(OpenFile& file, const std::shared_ptr<EpollSet>& set) {
  const Guard guard(table_mutex);
  file.epoll_sets.add(set);
}

void Descriptors::follow_substitute(OpenFile& file) {
  const Guard guard(table_mutex);
  if (!file.descriptors.empty()) {
    file.epoll_sets.follow_substitute(file.descriptors.front(), *file.socket);
  }
}

void Descriptors::own() {
  if (owner == 0) {
    owner = getpid();
    note_not_forked();
    madvise(slots_.data(), sizeof slots_, MADV_WIPEONFORK);
    follow_forks();
  }
}

Pin Descriptors::add(int fd, Roles roles) {
  own();
  drop_stale(fd);
  return fd < kMaxDescriptors && take_new() ? enter_file(fd, std::move(roles)) : Pin();
}

// A dormant socket is tracked already, and so must stay in the table whatever is scarce.
Pin Descriptors::add_adopted(int fd, std::shared_ptr<Socket> socket) {
  Roles roles{.socket = std::move(socket)};
  return is_dormant(fd) ? enter_file(fd, std::move(roles)) : add(fd, std::move(roles));
}

Pin Descriptors::make_file(Roles roles) {
  OpenFile& file = new_file();
  file.socket = std::move(roles.socket);
  file.identity = file.socket.get();
  file.inode.store(0, std::memory_order_relaxed);
  file.listener = std::move(roles.listener);
  file.epoll = std::move(roles.epoll);
  file.ring = std::move(roles.ring);
  file.is_ring.store(roles.is_ring, std::memory_order_relaxed);
  file.is_epoll.store(file.epoll != nullptr, std::memory_order_relaxed);
  file.pins = 1;
  return Pin(&file);
}

Pin Descriptors::enter_file(int fd, Roles roles) {
  Pin file = make_file(std::move(roles));
  const Guard guard(table_mutex);
  // Otherwise another thread has adopted the same listener, or has begun to withdraw.
  if (is_dormant(fd) || (peek(fd) == nullptr && !Withdrawal::begun())) {
    enter_slot(fd, *file);
    ++file->pins;
  }
  return file;
}

bool Descriptors::add_copy(int fd, OpenFile& file) {
  if (fd >= kMaxDescriptors) {
    return false;
  }
  drop_stale(fd);
  const Guard guard(table_mutex);
  if (file.descriptors.empty()) {
    ++file.pins;
  }
  enter_slot(fd, file);
  return true;
}

void Descriptors::remove(int fd, Number number) {
  if (peek(fd) == nullptr || ProvisionalSockets::remove(fd) ||
      (is_dormant(fd) && !replace_placeholder(fd))) {
    return;
  }
  // A provisional socket knows its epoll set only by the number.
  if (is_epoll(fd)) {
    ProvisionalSockets::promote_all();
  }
  Lock lock(table_mutex);
  // If the program closes a number twice at once, a new socket may have it by now.
  OpenFile* file = provisional_file(fd) == nullptr ? slot(fd).exchange(nullptr) : nullptr;
  if (file == nullptr) {
    return;
  }
  const bool was_in_use = file->descriptors.front() == fd;
  std::erase(file->descriptors, fd);
  const bool is_last = file->descriptors.empty();
  if (uint32_t only_ours = 1; is_last && file->pins.compare_exchange_strong(only_ours, 0)) {
    lock.unlock();
    finish(*file);
    return;
  }
  // The last descriptor's pin passes to this call.
  file->pins += is_last ? 0 : 1;
  const Pin ours(file);
  const int other = is_last ? -1 : file->descriptors.front();
  const bool may_move =
      !file->socket ||
      file->epoll_sets.outlive(fd, number, number == Number::kClosing ? fd : other, *file->socket);
  if (!is_last && was_in_use && file->socket) {
    file->socket->driver.use_descriptor(other);
  } else if (!is_last && was_in_use && file->epoll) {
    file->epoll->kernel.use_descriptor(other);
  }
  lock.unlock();
  if (!may_move && (!is_last || number == Number::kClosing)) [[unlikely]] {
    return_to_kernel(ours, "close of a descriptor in an epoll set");
  }
  if (is_last && file->socket) {
    file->socket->driver.outlive_descriptor();
  } else if (is_last && file->epoll) {
    file->epoll->kernel.outlive_descriptor();
  }
}

void Descriptors::remove_range(unsigned first, unsigned last) {
  for (unsigned fd = first; fd <= last && fd < static_cast<unsigned>(end_); ++fd) {
    remove(static_cast<int>(fd));
  }
}

void Descriptors::unlock_unused_memory() {
  const Guard guard(table_mutex);
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t first = (reinterpret_cast<uintptr_t>(slots_.data() + end_) / page + 1) * page;
  const uintptr_t end = reinterpret_cast<uintptr_t>(slots_.data() + slots_.size()) / page * page;
  if (first < end && munlock(reinterpret_cast<void*>(first), end - first) == 0) {
    madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  }
}

// The sets go first, so that none takes a socket's removal for its closing.
void Descriptors::clear() {
  for (const Pin& file : pin_all()) {
    if (file->epoll) {
      file->epoll->hand_to_kernel();
    }
  }
  // The calls that were woken go on in the kernel. One pin is this call's and one the table's.
  const Deadline patience = Clock::now() + std::chrono::seconds(1);
  for (const Pin& file : pin_all()) {
    while (file->pins > 2 && Clock::now() < patience) {
      poll(nullptr, 0, 1);
    }
  }
  remove_range(0, kMaxDescriptors);
  end_ = 0;
}

void Descriptors::finish(OpenFile& file) {
  try {
    if (file.socket) {
      file.socket->teardown.close();
    } else if (file.epoll) {
      file.epoll->close();
    }
  } catch (const std::bad_alloc&) {
    // The kernel's close still ends the connection, and the peer takes that for a killed process.
  }
  file.epoll_sets.clear();
  file.identity = nullptr;
  file.calls_directly.store(false, std::memory_order_relaxed);
  file.socket.reset();
  file.listener.reset();
  file.epoll.reset();
  file.ring.reset();
  const Guard guard(free_mutex);
  file.next = std::exchange(free_files, &file);
}

void Descriptors::before_fork() NO_THREAD_SAFETY_ANALYSIS {
  table_mutex.lock();
  free_mutex.lock();
  each_file([](OpenFile& file) { file.next = std::exchange(forking_, &file); });
}

void Descriptors::after_fork(bool in_child) NO_THREAD_SAFETY_ANALYSIS {
  if (in_child) {
    owner = getpid();
    memory_is_shared = false;
    note_not_forked();
    each_at_fork([](OpenFile& file) {
      // The calls that other threads were in have no counterpart here.
      file.pins = 1;
      for (const int fd : file.descriptors) {
        slot(fd) = &file;
      }
    });
  }
  forking_ = nullptr;
  free_mutex.unlock();
  table_mutex.unlock();
}

// The peers answer side by side, so all the sockets take little longer than one.
void return_to_kernel(std::span<Returning> sockets, const Trigger& trigger) {
  std::vector<Returning*> started;
  for (Returning& each : sockets) {
    if (Socket* socket = each.file.tracked_socket()) {
      started.push_back(&each);
      socket->teardown.start_return(each.use, trigger, each.until_gone);
    }
  }
  std::optional<Deadline> deadline;
  for (Returning* each : started) {
    const std::vector<int> descriptors = Descriptors::descriptors_of(*each->file);
    const auto replace = [&](int substitute) {
      each->replaced = true;
      for (const int fd : descriptors) {
        put_in_place_of(fd, substitute);
      }
    };
    each->file->socket->teardown.finish_return(each->use, replace, deadline);
    if (each->replaced) {
      Descriptors::follow_substitute(*each->file);
    }
  }
}

void put_in_place_of(int fd, int substitute) {
  fcntl(substitute, F_SETFL, fcntl(fd, F_GETFL));
  dup3(substitute, fd, (fcntl(fd, F_GETFD) & FD_CLOEXEC) != 0 ? O_CLOEXEC : 0);
}

void return_to_kernel(const Pin& file, const Trigger& trigger) {
  Returning one{file, Teardown::Use::kMeant};
  return_to_kernel(std::span(&one, 1), trigger);
}

void return_to_kernel(const Socket& socket, const Trigger& trigger) {
  for (const Pin& file : Descriptors::pin_all_but_dormant()) {
    if (file->socket.get() == &socket) {
      return_to_kernel(file, trigger);
    }
  }
}

int forget_stale(int fd) {
  if (Descriptors::may_change(fd)) [[unlikely]] {
    enter([&] { Descriptors::drop_stale(fd); });
  }
  return fd;
}

FILE* forget_stale(FILE* stream) {
  if (stream != nullptr) {
    forget_stale(fileno(stream));
  }
  return stream;
}

void before_closing(int fd) {
  if (Descriptors::may_change(fd)) {
    enter([&] { Descriptors::remove(fd); });
  } else if (Descriptors::concerns_us(fd)) {
    Descriptors::note_change_by_child(fd, fd);
  }
}

void after_writing_flags(unsigned first, unsigned last) {
  if (Descriptors::any() && !this_thread.inside &&
      (Descriptors::belong_to_this_process() || Descriptors::are_borrowed())) {
    enter([&] { Descriptors::forget_flags(first, last); });
  }
}

void lose_sight_of(int fd, const char* trigger) {
  if (Descriptors::may_change(fd)) {
    enter([&] { return_to_kernel(Descriptors::pin(fd), trigger); });
  }
}

}  // namespace ibwsd

#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "provider/support/mutex.hpp"
#include "provider/support/result.hpp"
#include "provider/transport/syn_mark.hpp"

namespace ibwsd {

// How to reach a client's socket in the runtime directory.
struct DirectoryAddress {
  static constexpr uint32_t kNames = 1 << 14;
  uint32_t name = 0;  // The number in the file's name, which is not 0.
  // Whoever may change the directory can give the name to another socket, but not this.
  uint32_t inode = 0;
};

// Containers find each other by read locks on ranges of the runtime directory itself. Nobody can
// open a directory for writing, so nobody can block such a lock or remove another's, and it ends
// with its process. Anybody can forge one. For any thread.
namespace directory_locks {

// It lasts for as long as this process, or a child of its fork, does.
void announce_listener();
bool has_listener();
// The address of a claim to this TCP port of a client's.
std::optional<DirectoryAddress> find_claim(uint16_t port);
// The ports of the clients whose SYN's timestamp may end in this byte. It asks the kernel a bounded
// number of times, and so misses some if there are very many.
std::set<uint16_t> ports_with_timestamp(uint8_t low_byte);

// A socket's file is in use while its name is held.
void hold_name(uint32_t name);
void release_name(uint32_t name);
bool is_name_held(uint32_t name);

}  // namespace directory_locks

// One use of one of this process's locks on the directory. For any thread.
class DirectoryLock {
 public:
  // A process's locks on one range merge, so their uses have to be counted.
  class Table {
   public:
    Result<std::shared_ptr<DirectoryLock>> claim_port(uint16_t port,
                                                      const DirectoryAddress& address);
    Result<std::shared_ptr<DirectoryLock>> claim_timestamp(uint8_t low_byte,
                                                           const DirectoryAddress& address);
    // Leads a server that sees another port to the client's own.
    Result<std::shared_ptr<DirectoryLock>> advertise_timestamp(const SynMark& mark, uint16_t port);

   private:
    friend DirectoryLock;
    Result<std::shared_ptr<DirectoryLock>> lock(off_t start, off_t length);
    void unlock(off_t start, off_t length);

    Mutex mutex_{LockRank::kTransport};
    std::map<off_t, size_t> uses_ GUARDED_BY(mutex_);  // By start.
  };

  DirectoryLock(Table& table, off_t start, off_t length)
      : table_(table), start_(start), length_(length) {}
  DirectoryLock(const DirectoryLock&) = delete;
  ~DirectoryLock() { table_.unlock(start_, length_); }

  off_t start() const { return start_; }

 private:
  Table& table_;
  off_t start_;
  off_t length_;
};

// Say that a connection is set up by way of one socket. Each end holds them until the proof is
// over, and goes on only if there is none for another socket. So no third process can relay the
// set-up and share the memory.
class Claims {
 public:
  // `mark` has all the timestamps that this end would accept. Fails if a claim has a rival.
  static Result<Claims> post(DirectoryLock::Table& table, const DirectoryAddress& address,
                             uint16_t port, const SynMark& mark);

 private:
  Status keep_if_unrivalled(std::shared_ptr<DirectoryLock> claim);

  std::vector<std::shared_ptr<DirectoryLock>> locks_;
};

}  // namespace ibwsd

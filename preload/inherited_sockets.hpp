// Finds the sockets that a new program will have. Only inside the library.
#pragma once

#include <spawn.h>

#include <algorithm>
#include <memory>
#include <memory_resource>
#include <unordered_map>
#include <vector>

#include "preload/descriptors.hpp"

namespace ibwsd {

// 0 if the descriptor names no socket.
uint64_t inode_in_kernel(int fd);
// Whether the descriptor table has that socket.
bool is_tracked(uint64_t inode);

struct InheritedSocket {
  Returning returning() const {
    return {file, renumbered ? Teardown::Use::kMeant : Teardown::Use::kPossible};
  }

  bool is_standard() const { return std::ranges::min(descriptors) <= STDERR_FILENO; }

  Pin file;
  std::pmr::vector<int> descriptors;  // In the new program.
  bool renumbered = false;            // Or a standard descriptor, and so inherited by no oversight.
};

struct Inheritance {
  // The new program gets the socket that `own_fd` names here, if it names one.
  void add(int own_fd, int fd_in_program);
  // Moves the dormant sockets to `sockets`.
  void adopt_dormant();
  bool empty() const { return sockets.empty() && dormant.empty(); }

  // For the small blocks that each socket needs.
  std::unique_ptr<std::pmr::memory_resource> memory =
      std::make_unique<std::pmr::monotonic_buffer_resource>();
  std::vector<InheritedSocket> sockets;  // Each has one entry, however many descriptors it has.
  // Of the files in `sockets`.
  std::pmr::unordered_map<const OpenFile*, size_t> places{memory.get()};
  std::vector<int> dormant;  // These keep their numbers.
  // A descriptor with a higher number than this reaches the new program as it is.
  int highest_touched = STDERR_FILENO;
  bool changes_directory = false;
};

// `actions` may be null.
Inheritance find_inheritance(const posix_spawn_file_actions_t* actions);

// The child of vfork has descriptors that the table knows nothing of, so it names their sockets by
// inode. Its parent then looks those up.
struct DescriptorInChild {
  int fd;
  uint64_t inode;
};
void forget_copies_in_child();
void note_copy_in_child(int fd);
std::vector<DescriptorInChild> find_sockets_in_child();
Inheritance find_inheritance(std::span<const DescriptorInChild> descriptors);

}  // namespace ibwsd

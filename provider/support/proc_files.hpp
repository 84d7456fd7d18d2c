// Reading /proc without libc's heap, and without a descriptor that the program could close.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

namespace ibwsd {

// Empty if any part of the file cannot be read.
std::string read_proc_file(const std::string& path);
// Empty, with errno set, if the link cannot be read. Only its first 64 bytes are given.
std::string target_of(const std::string& link);
// The entries of a directory whose names are `prefix` and a number, such as descriptors or threads.
std::vector<int> numbered_entries(const char* directory, std::string_view prefix = "");
// By a signal, and so between two instructions. A thread that a debugger holds has another state,
// and may have entered a system call that the kernel has yet to make.
bool is_stopped(pid_t process, pid_t thread);
// Removes the text up to the first `separator`, and that too, and gives the text.
std::string_view take_until(std::string_view& text, char separator);

}  // namespace ibwsd

#include "provider/support/proc_files.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include "provider/support/log.hpp"
#include "provider/support/private_fd.hpp"
#include "provider/support/text.hpp"

namespace ibwsd {
namespace {

constexpr size_t kPiece = 4096;

}  // namespace

std::string read_proc_file(const std::string& path) {
  const PrivateFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  for (ssize_t count = 1; count > 0;) {
    const size_t before = text.size();
    text.resize(before + kPiece);
    count = read(file.get(), text.data() + before, kPiece);
    text.resize(count < 0 ? 0 : before + count);
  }
  return text;
}

std::string target_of(const std::string& link) {
  std::array<char, 64> target{};
  const ssize_t size = readlink(link.c_str(), target.data(), target.size());
  return {target.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

std::vector<int> numbered_entries(const char* directory, std::string_view prefix) {
  const PrivateFd listing(open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  std::vector<int> numbers;
  std::vector<std::byte> buffer(kPiece);
  for (ssize_t size = 0; (size = getdents64(listing.get(), buffer.data(), kPiece)) > 0;) {
    for (ssize_t at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&buffer[at]);
      const std::string_view name = entry->d_name;
      if (const auto number = name.starts_with(prefix)
                                  ? whole_number(name.substr(prefix.size()), 10)
                                  : std::nullopt) {
        numbers.push_back(static_cast<int>(*number));
      }
      at += entry->d_reclen;
    }
  }
  return numbers;
}

bool is_stopped(pid_t process, pid_t thread) {
  const std::string status = read_proc_file(concat("/proc/", process, "/task/", thread, "/stat"));
  const size_t end_of_name = status.rfind(')');
  return end_of_name != std::string::npos && status.compare(end_of_name, 3, ") T") == 0;
}

std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

}  // namespace ibwsd

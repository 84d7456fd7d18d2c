#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>

#include "provider/support/log.hpp"
#include "tools/ibwsd/doctor/checks.hpp"
#include "tools/ibwsd/doctor/elf_file.hpp"

namespace ibwsd::doctor {
namespace {

// As `ibwsd run` finds it. A name that is not on the PATH may still be a file here.
std::string find_on_path(const std::string& name) {
  const char* path = std::getenv("PATH");
  std::istringstream directories(path != nullptr && name.find('/') == std::string::npos ? path
                                                                                        : "");
  for (std::string directory; std::getline(directories, directory, ':');) {
    std::string candidate = concat(directory.empty() ? "." : directory, "/", name);
    struct stat file {};
    if (stat(candidate.c_str(), &file) == 0 && S_ISREG(file.st_mode) &&
        access(candidate.c_str(), X_OK) == 0) {
      return candidate;
    }
  }
  return name;
}

Result<mode_t> mode_of_readable(const std::string& path) {
  struct stat file {};
  if (stat(path.c_str(), &file) != 0 || access(path.c_str(), R_OK) != 0) {
    const int error = errno;
    return system_error(concat("cannot read '", path, "'").c_str(), error);
  }
  if (!S_ISREG(file.st_mode)) {
    return make_error(EINVAL, concat("'", path, "' is not a regular file"));
  }
  return file.st_mode;
}

// The program that a script's first line names, seen through env. Empty if it is no script.
std::optional<std::string> interpreter_of(std::istream& file) {
  std::array<char, 256> line{};  // The kernel reads no more.
  file.get(line.data(), line.size());
  file.clear();
  if (!std::string_view(line.data()).starts_with("#!")) {
    return std::nullopt;
  }
  // A carriage return is no separator to the kernel.
  std::replace(line.begin(), line.end(), '\t', ' ');
  std::istringstream words(&line[2]);
  std::string first;
  while (first.empty() && std::getline(words, first, ' ')) {
  }
  for (std::string word; first.ends_with("/env") && std::getline(words, word, ' ');) {
    if (word == "-u" || word == "-C") {
      words >> word;
    } else if (!word.empty() && word[0] != '-' && word.find('=') == std::string::npos) {
      return find_on_path(word);
    }
  }
  return first;
}

// The loader ignores LD_PRELOAD's paths in a program that gains privileges.
void check_privileges(Report& report, const std::string& path, mode_t mode) {
  const bool sets_group = (mode & S_ISGID) != 0 && (mode & S_IXGRP) != 0;
  if ((mode & S_ISUID) != 0 || sets_group) {
    report.problem("set-id",
                   concat(path, (mode & S_ISUID) != 0 ? " is setuid" : " is setgid",
                          ": LD_PRELOAD is ignored whenever that changes the caller's identity"),
                   "start it as the user and group that it changes to, or run a copy without the "
                   "bit");
  }
  if (getxattr(path.c_str(), "security.capability", nullptr, 0) > 0) {
    report.problem("capabilities",
                   path + " has file capabilities: LD_PRELOAD is ignored, unless root starts it",
                   "remove them with `setcap -r`, and grant them by AmbientCapabilities= in its "
                   "systemd unit");
  }
}

void check_linking(Report& report, const std::string& path, const ElfFile& elf) {
  if (!elf.native) {
    report.problem("architecture", path + " is built for another processor or word size",
                   "use a build of it for this host's own architecture");
  } else if (elf.go) {
    report.problem("go", path + " is a Go program: its system calls do not pass through libc",
                   "leave it on the kernel, or put a preloaded proxy, such as HAProxy, beside it");
  } else if (elf.loader.empty()) {
    report.problem("static", path + " is statically linked, or a library: it names no loader",
                   "use a dynamically linked build of the program");
  } else if (!elf.loader.ends_with(native_loader())) {
    report.problem("libc", concat(path, " is loaded by ", elf.loader, ", which is not glibc's"),
                   "use a build of it for glibc");
  }
}

Status check_file(Report& report, const std::string& path, int scripts_left) {
  const mode_t mode = IBWSD_TRY(mode_of_readable(path));
  if (access(path.c_str(), X_OK) != 0) {
    report.problem("executable", "this user may not execute " + path,
                   "chmod +x it, and keep it off file systems that are mounted noexec");
  }
  std::ifstream file(path, std::ios::binary);
  if (const std::optional<std::string> interpreter = interpreter_of(file)) {
    report.note("interpreter", concat(path, " is a script for ", *interpreter,
                                      "; the programs that it starts need a check of their own"));
    const Status followed = scripts_left > 0 ? check_file(report, *interpreter, scripts_left - 1)
                                             : make_error(ELOOP, "scripts are nested too deeply");
    if (!followed) {
      report.problem("interpreter", followed.error().message,
                     interpreter->ends_with('\r')
                         ? "save the script with LF line ends, not CRLF"
                         : "install the interpreter, or correct the script's first line");
    }
  } else if (const Result<ElfFile> elf = ElfFile::read(file)) {
    check_linking(report, path, *elf);
    check_privileges(report, path, mode);
  } else {
    report.problem("format", concat(path, " ", elf.error().message),
                   "name the program itself, or start the script with a #! line");
  }
  return {};
}

}  // namespace

Status check_program(Report& report, const std::string& name) {
  constexpr int kMostNestedScripts = 5;  // Linux's limit.
  const std::string path = find_on_path(name);
  Status checked = check_file(report, path, kMostNestedScripts);
  if (checked && !report.has_problem()) {
    report.ok("program", path + " can be preloaded");
  }
  return checked;
}

}  // namespace ibwsd::doctor

#include "preload/handover.hpp"

#include <fcntl.h>

#include <charconv>
#include <climits>
#include <cstdio>
#include <cstring>

#include <sys/auxv.h>
#include "preload/entry.hpp"
#include "preload/faults.hpp"
#include "preload/lifecycle.hpp"
#include "preload/vfork_parent.hpp"
#include "provider/support/proc_files.hpp"

namespace ibwsd {
namespace {

// Gives the manifest, if there is to be one, once all the other sockets are the kernel's.
// `process` is the one that will run the program, or 0 for a child that has yet to begin.
Manifest hand_over(Inheritance& inheritance, const ProgramFile& program, ProgramKind kind,
                   pid_t process, std::vector<Returning>& rest) {
  Manifest manifest;
  if (kind == ProgramKind::kPreloaded) {
    manifest = Manifest::write(inheritance, rest);
  } else {
    inheritance.adopt_dormant();
    for (const InheritedSocket& each : inheritance.sockets) {
      rest.push_back(each.returning());
    }
  }

  if (!rest.empty()) {
    const auto start = process != 0 ? ProcessStart::of(process) : ProcessStart::now();
    // The other holders of a socket do not know that a child is about to begin.
    const auto own_start = ProcessStart::own();
    for (Returning& each : rest) {
      const bool is_shared = process == 0 && each.file->socket->ownership.is_shared();
      each.until_gone = each.use == Teardown::Use::kMeant ? std::nullopt
                        : is_shared                       ? own_start
                                                          : start;
    }
    return_to_kernel(rest, Trigger::program(is_path(program.path) ? program.path : ""));
  }
  return manifest;
}

// Well above the numbers that a program expects to get, if there is room.
UniqueFd inheritable_copy(int fd, int above) {
  constexpr int kOutOfTheWay = 768;
  const int copy = fcntl(fd, F_DUPFD, std::max(above + 1, kOutOfTheWay));
  return UniqueFd(copy >= 0 ? copy : fcntl(fd, F_DUPFD, above + 1));
}

}  // namespace

Handover::Handover(Start start, const ProgramFile& program, char* const* environment,
                   const posix_spawn_file_actions_t* actions)
    : start_(start), actions_(actions) {
  restore_programs_mask();
  Ticket::on_child_started();
  const bool in_child = Descriptors::any() && !this_thread.inside && Descriptors::are_borrowed();
  if (in_child || has_sockets()) {
    error_ = enter(ENOMEM, [&] {
      in_child ? prepare_in_child(program, environment) : prepare(program, environment);
      return error_;
    });
    restore_programs_mask();
  }
}

void Handover::add(UniqueFd descriptor) {
  if (count_ == 0) {
    kVariable.copy(variable_.data(), kVariable.size());
  }
  const size_t used = std::strlen(variable_.data());
  snprintf(&variable_[used], variable_.size() - used, count_ == 0 ? "%d" : ",%d", descriptor.get());
  descriptors_[count_++] = std::move(descriptor);
}

void Handover::prepare(const ProgramFile& program, char* const* environment) {
  Inheritance inheritance = find_inheritance(actions_);
  if (inheritance.empty()) {
    return;
  }
  spawn_.emplace();
  const bool is_known =
      inheritance.highest_touched < INT_MAX &&
      (!inheritance.changes_directory || (is_path(program.path) && *program.path == '/'));
  const ProgramKind kind = is_known ? kind_of(program, environment) : ProgramKind::kPlain;
  if (kind == ProgramKind::kMissing) {
    return;
  }
  const pid_t process = start_ == Start::kExec ? getpid() : 0;
  if (std::vector<Returning> rest;
      kind == ProgramKind::kPreloaded &&
      add_copies(hand_over(inheritance, program, kind, process, rest).descriptors,
                 inheritance.highest_touched)) {
    return;
  }
  Descriptors::forget_flags(0, UINT_MAX);
  Inheritance exact = find_inheritance(actions_);
  std::vector<Returning> rest;
  hand_over(exact, program, ProgramKind::kPlain, process, rest);
}

bool Handover::add_copies(std::span<const int> manifest, int above) {
  for (const int fd : manifest) {
    UniqueFd copy = inheritable_copy(fd, above);
    if (!copy) {
      withdraw_manifest(manifest);
      descriptors_ = {};
      count_ = 0;
      variable_ = {};
      return false;
    }
    add(std::move(copy));
  }
  return true;
}

// The parent sends a socket for each of the child's descriptors that needs a substitute, and then
// the manifest's descriptors.
void Handover::prepare_in_child(const ProgramFile& program, char* const* environment) {
  std::vector<DescriptorInChild> sockets = find_sockets_in_child();
  const ProgramKind kind = sockets.empty() ? ProgramKind::kMissing : kind_of(program, environment);
  if (kind == ProgramKind::kMissing) {
    return;
  }
  if (kind == ProgramKind::kPlain) {
    Descriptors::forget_flags(0, UINT_MAX);
    sockets = find_sockets_in_child();
  }
  const pid_t child = getpid();
  std::vector<int> replaced;
  auto received = VforkParent::ask([&](const VforkParent::Send& send) {
    Inheritance inheritance = find_inheritance(sockets);
    std::vector<Returning> rest;
    const Manifest manifest = hand_over(inheritance, program, kind, child, rest);
    for (const Returning& one : rest) {
      const auto own = one.replaced ? Descriptors::descriptors_of(*one.file) : std::vector<int>();
      if (!own.empty()) {
        const InheritedSocket& socket = inheritance.sockets[inheritance.places.at(&*one.file)];
        send(std::vector<int>(socket.descriptors.size(), own.front()));
        replaced.insert(replaced.end(), socket.descriptors.begin(), socket.descriptors.end());
      }
    }
    send(manifest.descriptors);
  });
  if (!received) {
    error_ = EAGAIN;
    return;
  }
  for (size_t i = 0; i < received->size(); ++i) {
    UniqueFd& descriptor = (*received)[i];
    if (i < replaced.size()) {
      put_in_place_of(replaced[i], descriptor.get());
    } else {
      fcntl(descriptor.get(), F_SETFD, 0);
      add(std::move(descriptor));
    }
  }
}

void Handover::cancel() {
  if (count_ > 0) {
    enter([&] {
      std::vector<int> descriptors(count_);
      std::transform(descriptors_.begin(), descriptors_.begin() + count_, descriptors.begin(),
                     std::mem_fn(&UniqueFd::get));
      withdraw_manifest(descriptors);
    });
  }
}

void Handover::receive(std::span<char*> words) {
  // A shell has a getenv and an unsetenv of its own, which do not work yet.
  std::string_view numbers;
  char** variable = environ;
  while (variable != nullptr && *variable != nullptr &&
         std::strncmp(*variable, kVariable.data(), kVariable.size()) != 0) {
    ++variable;
  }
  if (variable != nullptr && *variable != nullptr) {
    numbers = *variable + kVariable.size();
    for (; *variable != nullptr; ++variable) {
      variable[0] = variable[1];
    }

  } else if (words.size() >= 3 && words[0] == std::string_view("sh") &&
             words[1] == std::string_view("-c")) {
    std::string_view command = words.back();
    if (command.starts_with('#') && command.substr(1).starts_with(kVariable) &&
        command.find('\n') != std::string_view::npos) {
      numbers = take_until(command, '\n').substr(1 + kVariable.size());
      words.back() = const_cast<char*>(command.data());
    }
  }
  // A program that has gained privileges must not trust its caller's memory.
  if (numbers.empty() || getauxval(AT_SECURE) != 0 || !Descriptors::take_new()) {
    return;
  }
  enter([&] {
    std::vector<int> descriptors;
    while (!numbers.empty()) {
      const std::string_view number = take_until(numbers, ',');
      std::from_chars(number.begin(), number.end(), descriptors.emplace_back(-1));
    }
    adopt_inherited_sockets(descriptors);
  });
}

}  // namespace ibwsd

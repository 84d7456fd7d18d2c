#pragma once

#include <spawn.h>

#include <array>
#include <string_view>

#include "preload/environment.hpp"
#include "preload/manifest.hpp"
#include "preload/program_file.hpp"
#include "preload/withdrawal.hpp"
#include "provider/support/unique_fd.hpp"

namespace ibwsd {

// Readies the sockets that a new program inherits. If it runs the library it gets a Manifest, and
// otherwise they return to the kernel.
//
// For hooks. It keeps nothing on the heap, since an exec after vfork never returns to free it.
class Handover {
 public:
  // It names the manifest's descriptors, in the environment or ahead of a shell's command.
  static constexpr std::string_view kVariable = "_IBWSD_SOCKETS=";

  enum class Start : uint8_t { kExec, kSpawn };

  // `actions` may be null.
  Handover(Start start, const ProgramFile& program, char* const* environment,
           const posix_spawn_file_actions_t* actions);
  Handover(const Handover&) = delete;

  // An errno value if the program must not be started, or 0.
  int error() const { return error_; }
  // Empty if there is no manifest.
  const char* variable() const { return variable_.data(); }
  // Runs `start` with the environment that the program is to get.
  template <typename Run>
  auto pass_on(char* const* environment, Run start) const {
    return with_variable(variable(), environment,
                         [&](auto given) { return Withdrawal::pass_on(given, start); });
  }
  // The program did not start.
  void cancel();

  // For the new program, before its main(). Takes the variable out of `environ` or `words`.
  static void receive(std::span<char*> words);

 private:
  void prepare(const ProgramFile& program, char* const* environment);
  void prepare_in_child(const ProgramFile& program, char* const* environment);
  // Withdraws the manifest and gives false if no descriptor is left.
  bool add_copies(std::span<const int> manifest, int above);
  void add(UniqueFd descriptor);

  Start start_;
  const posix_spawn_file_actions_t* actions_;
  std::optional<HolderSearch::Spawn> spawn_;
  int error_ = 0;
  size_t count_ = 0;
  std::array<UniqueFd, Manifest::kMostDescriptors> descriptors_;
  std::array<char, kVariable.size() + 8 * Manifest::kMostDescriptors> variable_{};
};

// For posix_spawn and its kin, which give an errno value.
template <typename Spawn>
int spawn_with(const ProgramFile& program, char* const* environment,
               const posix_spawn_file_actions_t* actions, Spawn spawn) {
  Handover handover(Handover::Start::kSpawn, program, environment, actions);
  const int error = handover.error() != 0 ? handover.error() : handover.pass_on(environment, spawn);
  if (error != 0) {
    handover.cancel();
  }
  return error;
}

}  // namespace ibwsd

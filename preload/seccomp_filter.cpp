// Runs a classic BPF program on values of which some are unknown. A jump that depends on one is
// followed both ways. Jumps only go forward, so one pass visits every path.
#include "preload/seccomp_filter.hpp"

#include <linux/audit.h>
#include <linux/seccomp.h>

#include <array>
#include <cstddef>
#include <map>

namespace ibwsd {
namespace {

#if defined(__x86_64__)
constexpr uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#elif defined(__aarch64__)
constexpr uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#endif

using Value = std::optional<uint32_t>;

struct Registers {
  Value& accumulator() { return values[BPF_MEMWORDS]; }
  Value& index() { return values[BPF_MEMWORDS + 1]; }
  Value& memory(uint32_t word) { return values[word % BPF_MEMWORDS]; }

  // Keeps what two paths to one instruction agree on.
  void merge(const Registers& other) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = values[i] == other.values[i] ? values[i] : std::nullopt;
    }
  }

  std::array<Value, BPF_MEMWORDS + 2> values{};
};

Value field_at(uint32_t offset, const SystemCall& call) {
  if (offset == offsetof(seccomp_data, nr)) {
    return call.number;
  }
  if (offset == offsetof(seccomp_data, arch)) {
    return kArchitecture;
  }
  if (call.argument &&
      offset / 8 * 8 == offsetof(seccomp_data, args) + sizeof(uint64_t) * call.argument->index) {
    return static_cast<uint32_t>(call.argument->value >> offset % 8 * 8);
  }
  return std::nullopt;
}

Value load(const sock_filter& step, Registers& registers, const SystemCall& call) {
  switch (BPF_MODE(step.code)) {
    case BPF_ABS:
      return field_at(step.k, call);
    case BPF_IMM:
      return step.k;
    case BPF_LEN:
      return sizeof(seccomp_data);
    case BPF_MEM:
      return registers.memory(step.k);
    default:
      return std::nullopt;
  }
}

Value calculate(int operation, Value left, Value right) {
  if (operation == BPF_AND && (left == 0U || right == 0U)) {
    return 0;
  }
  if (!left || !right) {
    return std::nullopt;
  }
  switch (operation) {
    case BPF_ADD:
      return *left + *right;
    case BPF_SUB:
      return *left - *right;
    case BPF_MUL:
      return *left * *right;
    case BPF_DIV:
      return *right != 0 ? Value(*left / *right) : std::nullopt;
    case BPF_AND:
      return *left & *right;
    case BPF_OR:
      return *left | *right;
    case BPF_XOR:
      return *left ^ *right;
    case BPF_LSH:
      return *left << *right % 32;
    case BPF_RSH:
      return *left >> *right % 32;
    case BPF_NEG:
      return -*left;
    default:
      return std::nullopt;
  }
}

std::optional<bool> compare(int operation, Value left, Value right) {
  if (!left || !right) {
    return std::nullopt;
  }
  switch (operation) {
    case BPF_JEQ:
      return *left == *right;
    case BPF_JGE:
      return *left >= *right;
    case BPF_JGT:
      return *left > *right;
    default:
      return (*left & *right) != 0;
  }
}

bool is_acceptable(uint32_t verdict, const SystemCall& call) {
  const uint32_t action = verdict & SECCOMP_RET_ACTION_FULL;
  // With an errno value of 0 the call would seem to have worked.
  const bool fails = action == SECCOMP_RET_ERRNO && (verdict & SECCOMP_RET_DATA) != 0;
  return action == SECCOMP_RET_ALLOW || action == SECCOMP_RET_LOG ||
         (fails && call.need == SystemCall::Need::kMayFail);
}

Value operand_of(const sock_filter& step, Registers& registers) {
  return BPF_SRC(step.code) == BPF_X ? registers.index() : Value(step.k);
}

// For all but jumps and returns.
void execute(const sock_filter& step, Registers& registers, const SystemCall& call) {
  Value& accumulator = registers.accumulator();
  switch (BPF_CLASS(step.code)) {
    case BPF_LD:
      accumulator = load(step, registers, call);
      break;
    case BPF_LDX:
      registers.index() = load(step, registers, call);
      break;
    case BPF_ST:
      registers.memory(step.k) = accumulator;
      break;
    case BPF_STX:
      registers.memory(step.k) = registers.index();
      break;
    case BPF_ALU:
      accumulator = calculate(BPF_OP(step.code), accumulator, operand_of(step, registers));
      break;
    default:
      BPF_MISCOP(step.code) == BPF_TAX ? registers.index() = accumulator
                                       : accumulator = registers.index();
  }
}

}  // namespace

bool filter_allows(std::span<const sock_filter> filter, const SystemCall& call) {
  std::map<size_t, Registers> reached{{0, {}}};
  while (!reached.empty()) {
    auto [position, registers] = *reached.begin();
    reached.erase(reached.begin());
    if (position >= filter.size()) {
      return false;
    }
    const sock_filter& step = filter[position];
    const auto go_on = [&, next = position + 1, &now = registers](size_t skipped) {
      reached.try_emplace(next + skipped, now).first->second.merge(now);
    };
    if (BPF_CLASS(step.code) == BPF_RET) {
      const Value verdict = BPF_RVAL(step.code) == BPF_A ? registers.accumulator() : step.k;
      if (!verdict || !is_acceptable(*verdict, call)) {
        return false;
      }
    } else if (BPF_CLASS(step.code) != BPF_JMP) {
      execute(step, registers, call);
      go_on(0);
    } else if (BPF_OP(step.code) == BPF_JA) {
      go_on(step.k);
    } else {
      const auto holds =
          compare(BPF_OP(step.code), registers.accumulator(), operand_of(step, registers));
      go_on(holds.value_or(true) ? step.jt : step.jf);
      go_on(holds.value_or(false) ? step.jt : step.jf);
    }
  }
  return true;
}

}  // namespace ibwsd

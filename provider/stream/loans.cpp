#include "provider/stream/loans.hpp"

#include <utility>

namespace ibwsd {

bool PinnedCall::begin(Link& link, std::span<std::byte> bytes, Link::Use use, Transfer& transfer) {
  block_ = link.pin(bytes, use);
  transfer_ = block_ ? &transfer : nullptr;
  return block_ != nullptr;
}

void PinnedCall::end(size_t count) {
  block_.reset();
  if (transfer_ != nullptr) {
    *std::exchange(transfer_, nullptr) = {count, true};
  }
}

bool Lender::lend(Link& link, std::span<const std::byte> bytes, Transfer& transfer) {
  const std::span lent(const_cast<std::byte*>(bytes.data()), std::min(bytes.size(), appetite_));
  if (busy_ || lent.empty() || !call_.begin(link, lent, Link::Use::kSending, transfer)) {
    return false;
  }
  busy_ = true;
  unanswered_ = lent.size();
  link.send({.type = Control::Type::kLoan,
             .key = call_.block().key,
             .offset = reinterpret_cast<uintptr_t>(lent.data()),
             .value = lent.size()});
  return true;
}

Lender::Recall Lender::recall() {
  if (!call_) {
    return Recall::kNoCallWaits;
  }
  if (!owed_.try_push(call_.block().bytes)) {
    return Recall::kNoCopy;
  }
  call_.end(owed_.size());
  return Recall::kDone;
}

bool Lender::on_answer(uint64_t taken) {
  if (taken > unanswered_) {
    return false;
  }
  unanswered_ = 0;
  appetite_ = taken > 0 ? appetite_ : 0;
  repay(call_ ? 0 : taken);
  call_.end(taken);
  return true;
}

void Lender::repay(size_t size) {
  owed_.drop(size);
  busy_ = awaits_answer() || !owed_.empty();
}

void Lender::cancel() {
  call_.end(0);
  appetite_ = unanswered_ = 0;
  repay(owed_.size());
}

void Borrower::show_appetite(Link& link, size_t size) {
  size = std::min(size, kLargestLoan);
  if (reads_to_pass_ > 0) {
    --reads_to_pass_;
  } else if (size > shown_ && !loan_) {
    shown_ = size;
    link.send({.type = Control::Type::kAppetite, .value = size});
  }
}

bool Borrower::on_loan(const Control& loan) {
  if (loan_ || loan.value == 0) {
    return false;
  }
  loan_ = loan;
  ticks_held_ = 0;
  return true;
}

bool Borrower::borrow(Link& link, std::span<std::byte> into, Transfer& transfer) {
  into = into.first(std::min<size_t>({into.size(), loan_->value, kLargestLoan}));
  if (into.empty() || !call_.begin(link, into, Link::Use::kReceiving, transfer)) {
    return false;
  }
  fetch_posted_ = link.fetch(call_.block(), {loan_->offset, loan_->key});
  if (!fetch_posted_) {
    call_.end(0);
  }
  return fetch_posted_;
}

void Borrower::give_up() {
  if (call_) {
    shown_ = 0;
    call_.end(0);
  }
}

void Borrower::on_fetched(Link& link) {
  backoff_ /= 2;
  answer(link, fetching());
}

void Borrower::decline(Link& link) {
  constexpr int kMostToPass = 4096;
  if (holds_loan()) {
    shown_ = 0;
    reads_to_pass_ = backoff_ = std::min(4 * backoff_ + 4, kMostToPass);
    answer(link, 0);
  }
}

void Borrower::tick(Link& link) {
  constexpr int kLongestHold = 2;
  if (holds_loan() && ++ticks_held_ == kLongestHold) {
    decline(link);
  }
}

void Borrower::answer(Link& link, size_t taken) {
  loan_.reset();
  fetch_posted_ = false;
  link.send({.type = Control::Type::kTaken, .value = taken});
  call_.end(taken);
}

void Borrower::reset() {
  loan_.reset();
  fetch_posted_ = false;
  shown_ = 0;
  call_.end(0);
}

}  // namespace ibwsd

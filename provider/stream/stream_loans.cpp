// Where the loans of loans.hpp meet the rest of the stream.
#include "provider/stream/stream.hpp"

namespace ibwsd {

bool Stream::lend(std::span<const std::byte> bytes, Transfer& transfer) {
  pump();
  const bool lent = takes_loans() && sender_.lend(bytes, transfer);
  if (lent) {
    congested_ = true;
    on_written();
  }
  return lent;
}

// The peer may have read some of a loan, so without a copy the stream cannot go on.
bool Stream::recall_or_abort() {
  const Lender::Recall outcome = sender_.recall();
  if (outcome == Lender::Recall::kNoCopy) {
    abort_for_lack_of_memory();
  }
  return outcome == Lender::Recall::kDone;
}

void Stream::recall() {
  if (recall_or_abort()) {
    link_->send({.type = Control::Type::kRecall});
    changes_ |= kWritable;
  }
}

void Stream::show_appetite(size_t size) {
  if (takes_loans() && link_->fetches()) {
    borrower_.show_appetite(*link_, size);
  }
}

bool Stream::borrow(std::span<std::byte> into, Transfer& transfer) {
  if (holds_loan() && takes_loans() && receiver_.at_ring_end() && !read_shut_ &&
      borrower_.borrow(*link_, into, transfer)) {
    return true;
  }
  decline_loan();
  return false;
}

void Stream::decline_loan() {
  if (borrower_.holds_loan()) [[unlikely]] {
    borrower_.decline(*link_);
  }
}

void Stream::on_fetched() {
  changes_ |= kReadable;
  if (reset_ || peer_closed_) {
    borrower_.reset();
  } else if (!receiver_.on_borrowed(borrower_.fetching())) {
    borrower_.reset();
    violated("bytes, or an end, before the answer to its loan");
  } else {
    peer_farewell_.reset();
    credit_sent_ = receiver_.consumed();
    borrower_.on_fetched(*link_);
  }
}

const char* Stream::on_loan_record(const Control& record) {
  switch (record.type) {
    case Control::Type::kAppetite:
      sender_.on_appetite(record.value);
      return nullptr;
    case Control::Type::kLoan:
      if (!receiver_.on_loan() || !borrower_.on_loan(record)) {
        return "a loan out of turn";
      }
      peer_farewell_.reset();
      changes_ |= kReadable;
      return nullptr;
    case Control::Type::kTaken:
      if (!sender_.on_taken(record.value)) {
        return "an answer to a loan that was not made";
      }
      on_written();
      changes_ |= kWritable;
      pump();
      return nullptr;
    default:
      decline_loan();
      return nullptr;
  }
}

}  // namespace ibwsd

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "tests/differential/report.hpp"
#include "tests/differential/sequence.hpp"

namespace differential {
namespace {

// Between steps no more is unread than any receive window takes, so that FIONREAD is exact.
constexpr size_t kMostUnread = 24 << 10;
// One segment, so that a send is over before the reset that it may draw.
constexpr size_t kMostIntoTheVoid = 500;
constexpr uint32_t kEnded = POLLRDHUP | POLLHUP | POLLERR;

}  // namespace

Transfer Sequence::choose_send(Side side) {
  const size_t room = kMostUnread - unread_at(other(side));
  const size_t size = size_up_to(flows_from(side) ? room : std::min(room, kMostIntoTheVoid));
  const uint32_t flags = maybe(MSG_NOSIGNAL);
  return transfer_of(size, flags | maybe(MSG_DONTWAIT));
}

Transfer Sequence::choose_receive(Side side) {
  const size_t size = one_in(4) ? unread_at(side) : size_up_to(4 * kMostUnread);
  uint32_t flags = maybe(MSG_PEEK, 4);
  flags |= maybe(MSG_WAITALL, 4);
  flags |= maybe(MSG_TRUNC, 10);
  Transfer transfer = transfer_of(size, flags | maybe(MSG_DONTWAIT, 4));
  const size_t enough =
      (transfer.flags & MSG_WAITALL) != 0 ? size : std::min(size, models_[side].low_water);
  if (!models_[side].nonblocking && (twins_.look(side).events & kEnded) == 0 &&
      unread_at(side) < std::max<size_t>(enough, 1)) {
    transfer.form = std::max(transfer.form, Transfer::Form::kWithFlags);
    transfer.flags |= MSG_DONTWAIT;
  }
  return transfer;
}

void Sequence::send(Side side) {
  const Transfer transfer = choose_send(side);
  note(side, ": send ", transfer);
  twins_.on_both([&](Pair& pair) { return send_all(pair[side], transfer); });
}

void Sequence::receive(Side side) {
  const Transfer transfer = choose_receive(side);
  note(side, ": receive ", transfer);
  twins_.on_both([&](Pair& pair) { return receive_once(pair[side], transfer); });
}

void Sequence::select(Side side) {
  const uint32_t events = static_cast<uint32_t>(below(8));
  note(side, ": select ", event_names(events));
  twins_.on_both([&](Pair& pair) { return Outcome{by_select(pair[side].fd(), events, 0)}; });
}

void Sequence::control_epoll(Side side) {
  if (models_[side].first_descriptor_closed) {
    return;
  }
  constexpr std::array kOperations{std::pair{EPOLL_CTL_ADD, "ADD"}, std::pair{EPOLL_CTL_MOD, "MOD"},
                                   std::pair{EPOLL_CTL_DEL, "DEL"}};
  const auto [operation, name] = kOperations[below(5) / 2];
  uint32_t events = one_in(5) ? 0 : uint32_t{EPOLLIN};
  for (const uint32_t bit : {EPOLLOUT, EPOLLRDHUP, EPOLLET, EPOLLONESHOT}) {
    events |= maybe(bit, 3);
  }
  note(side, ": epoll_ctl ", name, ' ', event_names(events));
  twins_.control_epoll(side, operation, events);
}

void Sequence::wait_in_epoll(Side side) {
  note(side, ": epoll_wait");
  twins_.compare_epoll(side);
}

void Sequence::take_error(Side side) {
  note(side, ": SO_ERROR");
  twins_.on_both([&](Pair& pair) {
    Outcome outcome;
    socklen_t size = sizeof outcome.error;
    outcome.result = getsockopt(pair[side].fd(), SOL_SOCKET, SO_ERROR, &outcome.error, &size);
    return outcome;
  });
}

void Sequence::low_water(Side side) {
  set_low_water(side, 1 + size_up_to(4000));
}

void Sequence::linger(Side side) {
  const ::linger value{(models_[side].lingers ^= true) ? 1 : 0, 0};
  note(side, ": SO_LINGER ", value.l_onoff != 0 ? "0 s" : "off");
  twins_.on_both([&](Pair& pair) {
    return Outcome::of(setsockopt(pair[side].fd(), SOL_SOCKET, SO_LINGER, &value, sizeof value));
  });
}

void Sequence::toggle_blocking(Side side) {
  const int flags = (models_[side].nonblocking ^= true) ? O_NONBLOCK : 0;
  note(side, ": O_NONBLOCK ", flags != 0 ? "on" : "off");
  twins_.on_both([&](Pair& pair) { return Outcome::of(fcntl(pair[side].fd(), F_SETFL, flags)); });
}

void Sequence::duplicate(Side side) {
  note(side, ": dup");
  twins_.on_both([&](Pair& pair) {
    pair[side].descriptors.push_back(must(fcntl(pair[side].fd(), F_DUPFD_CLOEXEC, 0), "dup"));
    return Outcome{};
  });
}

void Sequence::close_copy(Side side) {
  if (twins_.descriptor_count(side) < 2) {
    return;
  }
  const size_t index = below(twins_.descriptor_count(side));
  models_[side].first_descriptor_closed |= index == 0;
  note(side, ": close copy ", index);
  twins_.on_both([&](Pair& pair) {
    std::vector<int>& descriptors = pair[side].descriptors;
    const Outcome outcome = Outcome::of(close(descriptors[index]));
    descriptors.erase(descriptors.begin() + static_cast<ptrdiff_t>(index));
    return outcome;
  });
}

void Sequence::shut_down(Side side) {
  const int how = one_in(2) ? SHUT_WR : static_cast<int>(below(3));
  note(side, ": shutdown ", std::array{"RD", "WR", "RDWR"}[how]);
  models_[side].read_shut |= how != SHUT_WR;
  models_[side].write_shut |= how != SHUT_RD;
  twins_.on_both([&](Pair& pair) { return Outcome::of(shutdown(pair[side].fd(), how)); });
}

void Sequence::close_end(Side side) {
  note(side, ": close");
  twins_.on_both([&](Pair& pair) { return close_all(pair[side]); });
}

}  // namespace differential

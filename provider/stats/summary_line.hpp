// How the tables of a command's processes reach `ibwsd run --summary`.
#pragma once

#include "provider/support/local_socket.hpp"
#include "provider/support/log.hpp"

namespace ibwsd::stats {

// Any user can list the socket's name, so that holds only a half of the ticket.
inline LocalName summary_address(const SummaryTicket& ticket) {
  return LocalName::abstract(
      concat("ibwsd-summary/", std::string_view(ticket.data(), ticket.size() / 2)));
}

// The end of the line that this gives tells the listener that the table is final.
inline PrivateFd send_to_summary(int table) {
  const SummaryTicket& ticket = settings().summary_ticket;
  PrivateFd line = ticket != SummaryTicket{} ? summary_address(ticket).connect() : PrivateFd();
  if (line) {
    send_with_fds(line.get(), std::as_bytes(std::span(ticket)), {table});
  }
  return line;
}

}  // namespace ibwsd::stats

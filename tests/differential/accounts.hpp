// What TCP_INFO and SIOCOUTQ say of an end, in a form that is the same for both twins.
#pragma once

#include "tests/differential/pair.hpp"

namespace differential {

inline constexpr int64_t kClosedState = 7;

int64_t tcp_state(const End& end);
// The twins carry different amounts, so this is tcpi_bytes_received less the bytes that the end has
// read or could read. Linux counts a FIN as one.
int64_t surplus_received(const End& end);
int64_t output_queue(const End& end);
// If nothing is unread, this sends an acknowledgement that TCP would delay for 40 ms.
void acknowledge_now(const End& end);

}  // namespace differential

// Keeps a peer from leaving descriptors in a Unix socket of the library's. The socket's last close
// would close them, and that close may be exec's, which no LingerLimit can shorten.
#pragma once

namespace ibwsd {

// Ends its receiving for good, in every process that has it, and discards what is queued. A
// listener's waiting callers go too. Any other kind of socket only stops lingering.
void stop_receiving(int socket);

// While this is on, a packet socket loses each new message, and its sender is not told.
void drop_new_messages(int socket, bool on);

bool is_unix_socket(int fd, int type);

}  // namespace ibwsd

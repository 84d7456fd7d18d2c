#pragma once

#include <memory>
#include <vector>

namespace ibwsd {

class Listener;

// A listening socket may have come through exec or from another process, so the library adopts it
// when it first matters. These two are only for inside the library.
std::shared_ptr<Listener> listener_at(int fd);
std::vector<std::shared_ptr<Listener>> all_listeners();

// For a hook: the program is about to wait for connections, if `fd` is a listening socket. The
// CM listener must be open by then, since a request may follow a connection at once.
void attend_listener(int fd);

}  // namespace ibwsd

#pragma once

namespace ibwsd {

// Whether the host has an iWARP device, or this process has seen one before. Too slow to ask for
// each connection.
bool host_has_iwarp();

}  // namespace ibwsd

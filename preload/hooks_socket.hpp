#pragma once

namespace ibwsd {

// The program may now read, write or watch any socket unseen, so all stay on the kernel.
void on_io_uring_setup();

}  // namespace ibwsd

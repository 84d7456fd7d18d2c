#pragma once

namespace ibwsd {

// Confines the calling thread to the CPUs of IBWSD_POLL_THREAD_AFFINITY_MASK, or logs why not.
void apply_affinity_setting();

}  // namespace ibwsd

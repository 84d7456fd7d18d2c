#pragma once

namespace ibwsd {

// Confines the calling thread to the CPUs of IBWSD_POLL_THREAD_AFFINITY_MASK, or logs why not.
void apply_affinity_setting();

// Call the first before the others. The second gives the CPUs that any of its callers could use,
// since a program may pin each thread to a CPU of its own.
void count_cpus_of_thread();
int cpus_of_threads();
int cpus_of_host();

}  // namespace ibwsd

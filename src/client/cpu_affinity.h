/* cpu_affinity.h: keeps a thread to one core while it waits, so that it wakes there.
 *
 * Linux tends to wake a thread on its waker's core, above all in a virtual machine, so that two workers that
 * one server answers compute in turn beside an idle core. Once it has left its perch, a thread may be moved
 * as ever. Only for the calling thread, which must start no other meanwhile. */
#ifndef KL_CLIENT_CPU_AFFINITY_H
#define KL_CLIENT_CPU_AFFINITY_H

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

/* A supervisor sets this where its workers, of one thread each, are as many as the cores. */
#define KL_FULL_HOST_VARIABLE "KILTER_FULL_HOST"

/* Zeroed is not taken. */
typedef struct {
    bool taken;
    cpu_set_t allowed; /* before */
} kl_cpu_affinity;

/* On the core that is `index` of `count` parts along those allowed. It does nothing if the system refuses. */
void kl_cpu_affinity_pin(kl_cpu_affinity *cpu_affinity, uint32_t index, uint32_t count);
void kl_cpu_affinity_unpin(kl_cpu_affinity *cpu_affinity);

#endif

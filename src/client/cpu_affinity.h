/* cpu_affinity.h: pins the calling thread to one core while it waits, so that it wakes there.
 *
 * Linux tends to wake a thread on the core of the thread that woke it, above all in a virtual machine. Two
 * workers that one server answers would then compute in turn, beside an idle core. A pinned thread must start
 * no other thread, which would inherit the pin. */
#ifndef KL_CLIENT_CPU_AFFINITY_H
#define KL_CLIENT_CPU_AFFINITY_H

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

/* A supervisor sets this when it runs as many single-threaded workers as there are cores. */
#define KL_FULL_HOST_VARIABLE "KILTER_FULL_HOST"

/* Start with it zeroed. */
typedef struct {
    bool pinned;
    cpu_set_t allowed; /* The cores that the thread could use before it was pinned. */
} kl_cpu_affinity;

/* Pins the thread to the core that lies `index` / `count` of the way through those that it may use. It does
 * nothing if the system refuses. */
void kl_cpu_affinity_pin(kl_cpu_affinity *affinity, uint32_t index, uint32_t count);
void kl_cpu_affinity_unpin(kl_cpu_affinity *affinity);

#endif

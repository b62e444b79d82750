#include "client/cpu_affinity.h"

#include "base/system_info.h"

static int nth_core(const cpu_set_t *set, uint64_t n) {
    int core = 0;
    while (!CPU_ISSET(core, set) || n--) core++;
    return core;
}

/* With SCHED_BATCH, the thread does not preempt the server that wakes it, which has other workers to answer.
 */
void kl_cpu_affinity_pin(kl_cpu_affinity *affinity, uint32_t index, uint32_t count) {
    if (sched_getscheduler(0) != SCHED_OTHER ||
        sched_getaffinity(0, sizeof affinity->allowed, &affinity->allowed))
        return;
    /* Under a CPU quota other jobs share these cores, and all of them would choose the same ones. */
    if (kl_usable_cores() < (uint32_t)CPU_COUNT(&affinity->allowed)) return;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(nth_core(&affinity->allowed, (uint64_t)index * (uint64_t)CPU_COUNT(&affinity->allowed) / count),
            &one);
    affinity->pinned = !sched_setaffinity(0, sizeof one, &one);
    if (affinity->pinned) sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
}

void kl_cpu_affinity_unpin(kl_cpu_affinity *affinity) {
    if (!affinity->pinned) return;
    affinity->pinned = false;
    sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0});
    sched_setaffinity(0, sizeof affinity->allowed, &affinity->allowed);
}

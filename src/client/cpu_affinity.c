#include "client/cpu_affinity.h"

#include "base/system.h"

static int nth_core(const cpu_set_t *set, uint64_t n) {
    int core = 0;
    while (!CPU_ISSET(core, set) || n--) core++;
    return core;
}

/* As a batch thread it does not displace the server that wakes it, which has others to answer. */
void kl_cpu_affinity_pin(kl_cpu_affinity *cpu_affinity, uint32_t index, uint32_t count) {
    if (sched_getscheduler(0) != SCHED_OTHER ||
        sched_getaffinity(0, sizeof cpu_affinity->allowed, &cpu_affinity->allowed))
        return;
    /* Under a CPU quota other jobs share these cores, and all of them would choose the same ones. */
    if (kl_usable_cores() < (uint32_t)CPU_COUNT(&cpu_affinity->allowed)) return;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(nth_core(&cpu_affinity->allowed,
                     (uint64_t)index * (uint64_t)CPU_COUNT(&cpu_affinity->allowed) / count),
            &one);
    cpu_affinity->taken = !sched_setaffinity(0, sizeof one, &one);
    if (cpu_affinity->taken) sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
}

void kl_cpu_affinity_unpin(kl_cpu_affinity *cpu_affinity) {
    if (!cpu_affinity->taken) return;
    cpu_affinity->taken = false;
    sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){0});
    sched_setaffinity(0, sizeof cpu_affinity->allowed, &cpu_affinity->allowed);
}

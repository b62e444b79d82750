#include "compat/client/trainer_identity.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/system_info.h"

static uint64_t id, started_ms;

static uint64_t since_boot_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

/* The kernel rounds the start down to a tick, so the next tick is taken: a process then never seems older
 * than it is. Without /proc, it counts as started now. */
static void identify(void) {
    id = kl_random_id();
    started_ms = since_boot_ms();
    kl_process_info self = kl_process_info_read("self");
    if (self.state)
        started_ms = KL_MIN(started_ms, (self.born_ticks + 1) * 1000 / (uint64_t)sysconf(_SC_CLK_TCK));
}

kl_queue_process kl_queue_this_process(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, identify);
    const char *run = kl_environment("KILTER_RUN_ID");
    return (kl_queue_process){
        .id = id, .age_ms = since_boot_ms() - started_ms, .run = run ? kl_hash(run, strlen(run), 0) | 1 : 0};
}

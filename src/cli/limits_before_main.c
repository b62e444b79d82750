/* limits_before_main.c: fits the process to its limits before main() runs. Some of that must come even before
 * the constructors of the shared libraries, which handle a shortage badly. */
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>

#include "base/rlimits.h"
#include "base/thread.h"
#include "cli/common.h"

enum { STARTUP_BYTES = 8 << 20 }; /* The constructors and the first threads need less than this. */

static cpu_set_t allowed_cores;
static bool narrowed;

/* As it loads, an OpenBLAS with threads starts one for each core that it may run on. Each maps 128 MiB and
 * retries for ever if it cannot, and a thread that cannot be started ends the process with SIGINT. So it is
 * shown one core, and models/blas.c adds the threads that a job asks for. $OPENBLAS_NUM_THREADS cannot serve:
 * libc sets up the environment after this, and would drop a variable that was set here. */
static void before_libraries(void) {
    if (!kl_rlimit_has_room(STARTUP_BYTES)) kl_cli_exit_for_memory();
    int core = sched_getcpu();
    if (core < 0 || sched_getaffinity(0, sizeof allowed_cores, &allowed_cores)) return;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    narrowed = !sched_setaffinity(0, sizeof one, &one);
}

__attribute__((used, section(".preinit_array"))) static void (*const first)(void) = before_libraries;

/* This is for the threads that libraries start. */
static void set_thread_stacks(void) {
    pthread_attr_t defaults;
    if (pthread_getattr_default_np(&defaults)) return;
    pthread_attr_setstacksize(&defaults, KL_THREAD_STACK_BYTES);
    pthread_setattr_default_np(&defaults);
    pthread_attr_destroy(&defaults);
}

__attribute__((constructor)) static void after_libraries(void) {
    if (narrowed) sched_setaffinity(0, sizeof allowed_cores, &allowed_cores);
    set_thread_stacks();
    /* Each further arena, of which a thread gets its own, would reserve 64 MiB of addresses. */
    if (kl_rlimit_is_set(RLIMIT_AS)) mallopt(M_ARENA_MAX, 1);
}

/* limits_before_main.c: fits the process to its limits before main() runs. Some of that must come even before
 * the constructors of the shared libraries, which handle a shortage badly. */
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#include "base/rlimits.h"
#include "base/thread.h"
#include "cli/common.h"

enum { STARTUP_BYTES = 8 << 20 }; /* The constructors and the first threads need less than this. */

static void before_libraries(void) {
    if (!kl_rlimit_has_room(STARTUP_BYTES)) kl_cli_exit_for_memory();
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
    set_thread_stacks();
    /* Each further arena, of which a thread gets its own, would reserve 64 MiB of addresses. */
    if (kl_rlimit_is_set(RLIMIT_AS)) mallopt(M_ARENA_MAX, 1);
}

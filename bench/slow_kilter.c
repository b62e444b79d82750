/* slow_kilter.c: linked into the command, it makes a built-in worker ten times slower. After each matrix
 * product it sleeps for nine times the processor time that its thread has used since the last one. */
#include <stdint.h>
#include <time.h>

#include "kernels/matmul.h"

enum { TIMES_SLOWER = 10, NS = 1000000000 };

static int64_t read_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * NS + now.tv_nsec;
}

/* A sleep that lasts longer than was asked is made up for by the next. */
static void sleep_off_the_work(void) {
    static _Thread_local int64_t used_ns, owed_ns;
    if (used_ns) owed_ns += (TIMES_SLOWER - 1) * (read_ns(CLOCK_THREAD_CPUTIME_ID) - used_ns);
    int64_t start_ns = read_ns(CLOCK_MONOTONIC);
    if (owed_ns > 0) nanosleep(&(struct timespec){owed_ns / NS, owed_ns % NS}, NULL);
    owed_ns -= read_ns(CLOCK_MONOTONIC) - start_ns;
    used_ns = read_ns(CLOCK_THREAD_CPUTIME_ID);
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap chooses these names. */
__typeof__(kl_matmul) __real_kl_matmul, __wrap_kl_matmul;

void __wrap_kl_matmul(const kl_product *product, kl_thread_pool *thread_pool) {
    __real_kl_matmul(product, thread_pool);
    sleep_off_the_work();
}
/* NOLINTEND(bugprone-reserved-identifier) */

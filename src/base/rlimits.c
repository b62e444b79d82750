#include "base/rlimits.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

static unsigned long long limit_of(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) ? RLIM_INFINITY : limit.rlim_cur;
}

bool kl_rlimit_is_set(int resource) { return limit_of(resource) != RLIM_INFINITY; }

size_t kl_rlimit_raise(int resource, size_t wanted) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) || limit.rlim_cur >= wanted) return wanted;
    setrlimit(resource, &(struct rlimit){wanted < limit.rlim_max ? wanted : limit.rlim_max, limit.rlim_max});
    return limit_of(resource);
}

bool kl_rlimit_has_room(size_t size_bytes) {
    void *room = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room != MAP_FAILED) munmap(room, size_bytes);
    return room != MAP_FAILED;
}

/* The figures are in KiB, as the shell takes and prints them. */
static kl_remedy memory_remedy(void) {
    kl_remedy remedy = {""};
    unsigned long long space = limit_of(RLIMIT_AS), data = limit_of(RLIMIT_DATA);
    if (space != RLIM_INFINITY && data != RLIM_INFINITY)
        snprintf(remedy.text, sizeof remedy.text,
                 ": raise `ulimit -v` and `ulimit -d`, which are %llu and %llu KiB", space >> 10, data >> 10);
    else if (space != RLIM_INFINITY)
        snprintf(remedy.text, sizeof remedy.text, ": raise `ulimit -v`, which is %llu KiB", space >> 10);
    else if (data != RLIM_INFINITY)
        snprintf(remedy.text, sizeof remedy.text, ": raise `ulimit -d`, which is %llu KiB", data >> 10);
    return remedy;
}

kl_remedy kl_rlimit_remedy(int os_errno) {
    kl_remedy remedy = {""};
    if (os_errno == EMFILE)
        snprintf(remedy.text, sizeof remedy.text, ": raise `ulimit -n`, which is %llu",
                 limit_of(RLIMIT_NOFILE));
    return os_errno == ENOMEM ? memory_remedy() : remedy;
}

/* The kernel does not say which of the two limits it was. */
kl_remedy kl_rlimit_process_remedy(void) {
    kl_remedy remedy = {": raise the control group's pids.max"};
    if (kl_rlimit_is_set(RLIMIT_NPROC))
        snprintf(remedy.text, sizeof remedy.text,
                 ": raise `ulimit -u`, which is %llu, or the control group's pids.max",
                 limit_of(RLIMIT_NPROC));
    return remedy;
}

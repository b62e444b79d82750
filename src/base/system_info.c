#include "base/system_info.h"

#include <errno.h>
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/times.h>
#include <time.h>
#include <unistd.h>
#include <uv.h>

#include "base/cgroup.h"
#include "base/fs.h"

kl_host_name kl_this_host(void) {
    kl_host_name host = {""};
    gethostname(host.text, sizeof host.text - 1);
    return host;
}

/* Finds the first line that starts with `prefix`, and gives the rest of it. */
static bool find_line(const char *path, const char *prefix, char *rest, size_t capacity) {
    FILE *file = fopen(path, "re");
    char line[512];
    bool found = false;
    while (file && !found && fgets(line, sizeof line, file)) found = !strncmp(line, prefix, strlen(prefix));
    if (file) fclose(file);
    if (found) snprintf(rest, capacity, "%s", line + strlen(prefix));
    return found;
}

static char state_of(uint32_t pid) {
    char state[8] = "?";
    find_line(kl_path_of("/proc/%u/status", pid).text, "State:\t", state, sizeof state);
    return *state;
}

bool kl_process_is_alive(uint32_t pid) {
    return pid && pid <= INT32_MAX && (!kill((pid_t)pid, 0) || errno != ESRCH) &&
           !strchr("ZX", state_of(pid));
}

static kl_cgroup_limits cgroup_limits;

static void read_cgroup_limits(void) { cgroup_limits = kl_cgroup_read_limits("/proc/self"); }

/* They are read once, since a host may have thousands of mounts to look through. */
static kl_cgroup_limits own_cgroup_limits(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_cgroup_limits);
    return cgroup_limits;
}

uint32_t kl_usable_cores(void) {
    cpu_set_t set;
    uint32_t allowed = sched_getaffinity(0, sizeof set, &set) ? 1 : (uint32_t)CPU_COUNT(&set);
    return KL_MIN(allowed, own_cgroup_limits().cores);
}

static uint64_t available_memory(void) {
    char kib[64];
    uint64_t bytes = find_line("/proc/meminfo", "MemAvailable:", kib, sizeof kib)
                         ? strtoull(kib, NULL, 10) << 10
                         : uv_get_total_memory();
    return KL_MIN(bytes, own_cgroup_limits().memory_bytes);
}

const char *kl_environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

uint64_t kl_this_launch(void) {
    const char *launch = kl_environment("KILTER_LAUNCH");
    return launch ? strtoull(launch, NULL, 16) : 0;
}

/* Includes the time of the children that the process has waited for. Returns 0 for a process that has gone.
 */
static uint64_t cpu_ticks_of(long pid) {
    char line[1024] = "";
    FILE *file = fopen(kl_path_of("/proc/%ld/stat", pid).text, "re");
    if (!file) return 0;
    char *field = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    enum { NAME = 2, UTIME = 14, CSTIME = 17 }; /* The fields' numbers in proc(5). */
    uint64_t ticks = 0;
    for (int number = NAME + 1; field && number <= CSTIME; number++) {
        field = strchr(field + 1, ' ');
        if (field && number >= UTIME) ticks += strtoull(field, NULL, 10);
    }
    return ticks;
}

static uint64_t cpu_ticks_below(long pid) {
    glob_t lists = {0};
    uint64_t ticks = 0;
    char *word = NULL;
    size_t capacity = 0;
    glob(kl_path_of("/proc/%ld/task/*/children", pid).text, GLOB_NOSORT, NULL, &lists);
    for (size_t i = 0; i < lists.gl_pathc; i++) {
        FILE *list = fopen(lists.gl_pathv[i], "re");
        if (!list) continue;
        while (getdelim(&word, &capacity, ' ', list) > 0) {
            long child = strtol(word, NULL, 10);
            ticks += cpu_ticks_of(child) + cpu_ticks_below(child);
        }
        fclose(list);
    }
    free(word);
    globfree(&lists);
    return ticks;
}

static uint64_t children_cpu_us(void) {
    struct tms ended = {0};
    times(&ended);
    uint64_t ticks = (uint64_t)(ended.tms_cutime + ended.tms_cstime) + cpu_ticks_below(getpid());
    return ticks * 1000000 / (uint64_t)sysconf(_SC_CLK_TCK);
}

kl_usage kl_usage_read(kl_usage_meter *meter, uint64_t now_us) {
    if (meter->read_us && now_us - meter->read_us < 1000000) return meter->usage;
    struct timespec cpu = {0};
    size_t resident_bytes = 0;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
    uv_resident_set_memory(&resident_bytes);
    uint64_t cpu_us = (uint64_t)cpu.tv_sec * 1000000 + (uint64_t)cpu.tv_nsec / 1000 + children_cpu_us();
    /* The sum falls when a descendant is orphaned. */
    double cores = meter->read_us && cpu_us > meter->cpu_us
                       ? (double)(cpu_us - meter->cpu_us) / (double)(now_us - meter->read_us)
                       : 0;
    *meter = (kl_usage_meter){{cores, resident_bytes}, now_us, cpu_us};
    return meter->usage;
}

uint64_t kl_default_server_memory(void) {
    const char *found = kl_environment(KL_HOST_MEMORY_VARIABLE);
    return found ? strtoull(found, NULL, 10) : available_memory() / 10 * 7;
}

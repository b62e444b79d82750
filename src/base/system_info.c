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

kl_process_info kl_process_info_read(const char *pid) {
    /* These are the fields' numbers in proc(5). The name before them may hold any character. */
    enum { PARENT = 4, GROUP, UTIME = 14, STIME, CUTIME, CSTIME, THREADS = 20, BORN = 22 };
    char text[1024] = "";
    FILE *file = fopen(kl_path_of("/proc/%s/stat", pid).text, "re");
    char *name_end = file && fread(text, 1, sizeof text - 1, file) ? strrchr(text, ')') : NULL;
    if (file) fclose(file);
    if (!name_end || strlen(name_end) < 4) return (kl_process_info){0};
    uint64_t fields[BORN + 1];
    char *at = name_end + 3;
    for (int i = PARENT; i <= BORN; i++) fields[i] = strtoull(at, &at, 10);
    return (kl_process_info){(pid_t)strtol(text, NULL, 10),
                             (pid_t)fields[PARENT],
                             (pid_t)fields[GROUP],
                             name_end[2],
                             fields[THREADS],
                             fields[UTIME] + fields[STIME] + fields[CUTIME] + fields[CSTIME],
                             fields[BORN]};
}

bool kl_process_is_alive(uint32_t pid) {
    char state = kl_process_info_read(kl_path_of("%u", pid).text).state;
    return pid && pid <= INT32_MAX && (!kill((pid_t)pid, 0) || errno != ESRCH) && state != 'Z' &&
           state != 'X';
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
    kl_path kib = kl_fs_find_line("/proc/meminfo", "MemAvailable:");
    uint64_t bytes = *kib.text ? strtoull(kib.text, NULL, 10) << 10 : uv_get_total_memory();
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
            ticks += kl_process_info_read(kl_path_of("%ld", child).text).cpu_ticks + cpu_ticks_below(child);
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

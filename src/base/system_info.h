/* system_info.h: facts about this machine and process. None of them may decide a job's result. */
#ifndef KL_BASE_SYSTEM_INFO_H
#define KL_BASE_SYSTEM_INFO_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct {
    char text[64];
} kl_host_name;

kl_host_name kl_this_host(void);
bool kl_process_is_alive(uint32_t pid); /* A zombie does not count as alive. */
/* A process, as /proc/PID/stat describes it. Times are in the ticks of _SC_CLK_TCK. */
typedef struct {
    pid_t pid, parent, group;
    char state; /* It is 'Z' for a zombie, and 0 if there is no such process. */
    uint64_t threads;
    uint64_t cpu_ticks;  /* This includes the children that it has waited for. */
    uint64_t born_ticks; /* This counts from the boot, and tells it from a later process with its pid. */
} kl_process_info;

/* `pid` is the name of a folder in /proc: a number, or "self". */
kl_process_info kl_process_info_read(const char *pid);

/* The cores that this process may run on, but no more than the CPU quota of its control groups. */
uint32_t kl_usable_cores(void);
/* What a job's servers on this machine may take together: 70% of what is free, or can be freed, within the
 * limits of this process's control groups. A supervisor passes on what it found before any of them had taken
 * some. */
#define KL_HOST_MEMORY_VARIABLE "KILTER_HOST_MEMORY"
uint64_t kl_default_server_memory(void);
/* Returns the variable's value, or NULL if it is unset or empty. */
const char *kl_environment(const char *name);
/* Returns the id that the supervisor gave this process in $KILTER_LAUNCH, or 0 if there is none. */
uint64_t kl_this_launch(void);

/* What one process uses. Zero stands for unknown. */
typedef struct {
    double cores;          /* The cores that it and its descendants kept busy over the last second. */
    uint64_t memory_bytes; /* Its resident memory, without its children's. */
} kl_usage;

/* It starts zeroed. */
typedef struct {
    kl_usage usage;
    uint64_t read_us, cpu_us;
} kl_usage_meter;

/* Returns this process's usage. It asks the system about once a second, however often it is called. */
kl_usage kl_usage_read(kl_usage_meter *meter, uint64_t now_us);

#endif

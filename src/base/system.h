/* system.h: facts about this machine and process. None of them may decide a job's result. */
#ifndef KL_BASE_SYSTEM_H
#define KL_BASE_SYSTEM_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char text[64];
} kl_host_name;

kl_host_name kl_this_host(void);
bool kl_process_is_alive(uint32_t pid); /* a zombie is not */
/* The cores that this process may run on, but no more than the CPU quota of its control groups. */
uint32_t kl_usable_cores(void);
/* What a job's servers on this machine may take together: 70% of what is free, or can be freed, within the
 * limits of this process's control groups. A supervisor passes on what it found before any of them had taken
 * some. */
#define KL_HOST_MEMORY_VARIABLE "KILTER_HOST_MEMORY"
uint64_t kl_default_server_memory(void);
/* The variable's value; NULL if it is unset or empty. */
const char *kl_environment(const char *name);
/* What the supervisor calls this process, from $KILTER_LAUNCH; 0 if there is none. */
uint64_t kl_this_launch(void);

/* Of one process. Zeroed is unknown. */
typedef struct {
    double cores;          /* kept busy by it and its descendants, over the last second */
    uint64_t memory_bytes; /* resident, without its children */
} kl_usage;

/* Starts zeroed. */
typedef struct {
    kl_usage usage;
    uint64_t read_us, cpu_us;
} kl_usage_meter;

/* This process's. It asks the system about once a second, however often it is called. */
kl_usage kl_usage_read(kl_usage_meter *meter, uint64_t now_us);

#endif

/* cgroup.h: the limits that control groups put on a process, in either version or a mixture of the two. */
#ifndef KL_BASE_CGROUP_H
#define KL_BASE_CGROUP_H

#include <stdint.h>

/* A field has its type's largest value where there is no limit. */
typedef struct {
    uint64_t memory_bytes;
    uint32_t cores; /* The CPU quota, rounded up to whole cores. */
} kl_cgroup_limits;

/* The least limits of the process's group and of its ancestors, as far as its mounts show them. `process` is
 * its folder, such as /proc/self. A file that cannot be read sets no limit. */
kl_cgroup_limits kl_cgroup_read_limits(const char *process);

#endif

/* allocator.h: decides how many workers each job of a cluster gets. It is a pure function, whose rules are in
 * docs/autoscaling.md. It checks that its counts fit on the nodes, but leaves the choice of node to the
 * cluster's scheduler. */
#ifndef KL_AUTOSCALE_ALLOCATOR_H
#define KL_AUTOSCALE_ALLOCATOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum { KL_MAX_ALLOCATED_WORKERS = 1 << 16 }; /* A job's larger maximum counts as this. */

/* These are a pod's requests. None is negative, and their sum over a cluster is below 2^62. */
typedef struct {
    int64_t millicpu, memory_bytes, gpus;
} kl_resources;

static inline void kl_resources_add(kl_resources *to, kl_resources amount, int64_t times) {
    to->millicpu += amount.millicpu * times;
    to->memory_bytes += amount.memory_bytes * times;
    to->gpus += amount.gpus * times;
}

typedef struct {
    kl_resources capacity;
    kl_resources taken; /* This counts every pod on the node that is not in some job's `placed`. */
} kl_cluster_node;

/* This describes one job. Pods that are being deleted are left out everywhere. */
typedef struct {
    kl_resources worker;
    uint32_t min_workers, max_workers;
    /* Entry i is the speed of i + 1 workers over that of one. With no entries, the job is ranked by EDL's
     * rule: how far it is from its maximum. */
    const double *speedup;
    size_t speedup_count;

    const uint32_t *placed; /* This has the node of each worker that has one. The last is removed first. */
    size_t placed_count;
    const kl_resources
        *unplaced; /* These are its masters and servers that have no node, or do not exist yet. */
    size_t unplaced_count;
    const bool *eligible; /* For each node, this says whether new pods may go there. NULL allows all. */
} kl_job_request;

typedef struct {
    const kl_cluster_node *nodes;
    size_t node_count;
    const kl_job_request *job_requests; /* The oldest job comes first. */
    size_t job_request_count;
    /* No job grows beyond its minimum once this share of a resource is taken. It is above 0 and at most 1. */
    double target_load;
} kl_allocation_problem;

typedef struct {
    uint32_t workers; /* This lies between the job's minimum and maximum. */
    bool waits;       /* Its minimum and its other pods do not fit, even if every other job shrinks. */
    /* It would use this many more, but no node has room for one. Pods for them make a cluster autoscaler add
     * nodes. */
    uint32_t unmet;
} kl_job_allocation;

/* Fills in one share for each job request. Call it again whenever pods have come or gone, since some changes
 * wait for others. Returns KL_EINVAL if an argument breaks the rules above. */
kl_code kl_allocate(const kl_allocation_problem *cluster, kl_job_allocation *shares, kl_error *err);

#endif

/* allocator.h: how many workers each job of a cluster gets. A pure function; docs/autoscaling.md has its
 * rules.
 *
 * It checks that its counts fit on the nodes, and leaves the choice of node to the cluster's scheduler. */
#ifndef KL_AUTOSCALE_ALLOCATOR_H
#define KL_AUTOSCALE_ALLOCATOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

enum { KL_MAX_ALLOCATED_WORKERS = 1 << 16 }; /* of one job; a larger maximum counts as this */

/* What a pod requests. None is negative, and all of a cluster's add up to less than 2^62. */
typedef struct {
    int64_t millicpu, memory_bytes, gpus;
} kl_resources;

typedef struct {
    kl_resources capacity;
    kl_resources taken; /* by every pod on it that is not among some job request's `placed` */
} kl_cluster_node;

/* A job. Pods that are being deleted count nowhere. */
typedef struct {
    kl_resources worker;
    uint32_t min_workers, max_workers;
    const double *speedup; /* entry i for i + 1 workers, over one worker; without a count, EDL's rule holds */
    size_t speedup_count;

    const uint32_t *placed; /* the node of each worker that has one; the last is the first to go */
    size_t placed_count;
    const kl_resources
        *unplaced; /* its other pods (master, servers) that have no node, or do not exist yet */
    size_t unplaced_count;
    const bool *eligible; /* for each node, whether new pods of the job may go there; NULL: all */
} kl_job_request;

typedef struct {
    const kl_cluster_node *nodes;
    size_t node_count;
    const kl_job_request *job_requests; /* oldest first */
    size_t job_request_count;
    double target_load; /* above 0, up to 1: the share of each resource beyond which no job exceeds its
                           minimum */
} kl_allocation_problem;

typedef struct {
    uint32_t workers; /* from its minimum to its maximum */
    bool waits;       /* there is no room for its minimum and its other pods, whoever else shrinks */
} kl_job_allocation;

/* Fills in one share for each job request. Call again whenever pods have come or gone: some changes wait for
 * others. KL_EINVAL if an argument breaks the rules above. */
kl_code kl_allocate(const kl_allocation_problem *cluster, kl_job_allocation *shares, kl_error *err);

#endif

/* worker_allocation.h: describes the cluster to autoscale/allocator.h, to learn how many workers each elastic
 * job gets. It does no I/O. */
#ifndef KL_OPERATOR_WORKER_ALLOCATION_H
#define KL_OPERATOR_WORKER_ALLOCATION_H

#include "operator/observed_state.h"

typedef struct {
    kl_training_job job;
    bool valid;
    int64_t created_s;
    kl_observed observed;
    json_t *status; /* This is its status, as status.h computes it. */
    uint32_t workers;
} kl_elastic_job;

/* Sets `workers` of the elastic jobs that have not ended. `pods` are all the cluster's. */
kl_code kl_allocate_workers(kl_elastic_job *elastic_jobs, size_t count, const json_t *nodes,
                            const json_t *pods, double max_load, kl_error *err);

#endif

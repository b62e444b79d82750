/* utility.h: what each worker above a job's minimum is worth, for the resources that it takes.
 *
 * Pollux maximises the sum of each job's speed-up times one worker's dominant share of the cluster. So a
 * worker adds, for its share, just the speed-up that it adds. */
#ifndef KL_AUTOSCALE_UTILITY_H
#define KL_AUTOSCALE_UTILITY_H

#include "autoscale/allocator.h"

/* For the `count` workers up to its maximum. The values never rise, and are 0 for workers that are not known
 * to help. False if out of memory. */
bool kl_worker_utility(const kl_job_request *job_request, size_t count, double *utility);

#endif

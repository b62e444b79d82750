#include "autoscale/utility.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"

static double measured(const kl_job_request *job_request, size_t workers) {
    double speedup = workers ? job_request->speedup[workers - 1] : 0;
    return isfinite(speedup) && speedup > 0 ? KL_MIN(speedup, KL_MAX_ALLOCATED_WORKERS) : 0;
}

/* A curve goes on as it ends, up to twice its length, so that a job gets to measure more of it. */
static double gain_of(const kl_job_request *job_request, size_t worker) {
    size_t known = job_request->speedup_count;
    if (worker > 2 * known) return 0;
    worker = KL_MIN(worker, known);
    return measured(job_request, worker) - measured(job_request, worker - 1);
}

/* Makes the gains those of the curve's concave hull, by averaging wherever they rise: workers that help only
 * together, as when they come to divide the slots evenly, share the credit. */
static void level(double *gains, size_t count, uint32_t *lengths) {
    size_t runs = 0;
    for (size_t i = 0; i < count; i++) {
        double mean = gains[i];
        uint32_t length = 1;
        for (; runs && gains[runs - 1] < mean; length += lengths[runs]) {
            runs--;
            mean = (mean * length + gains[runs] * lengths[runs]) / (length + lengths[runs]);
        }
        gains[runs] = mean;
        lengths[runs++] = length;
    }
    while (runs--)
        for (double mean = KL_MAX(gains[runs], 0); lengths[runs]--;) gains[--count] = mean;
}

bool kl_worker_utility(const kl_job_request *job_request, size_t count, double *utility) {
    for (size_t i = 0; i < count; i++)
        utility[i] = job_request->speedup_count ? gain_of(job_request, job_request->min_workers + i + 1)
                                                : 1 - (double)i / (double)count; /* 1 - EDL's fulfilment */
    uint32_t *lengths = malloc((count + 1) * sizeof *lengths);
    if (!lengths) return false;
    level(utility, count, lengths);
    free(lengths);
    return true;
}

/* metrics.h: the operator's figures, for Prometheus. They are served to anyone, so they name no job. */
#ifndef KL_OPERATOR_METRICS_H
#define KL_OPERATOR_METRICS_H

#include <stdatomic.h>

#include "base/bytes.h"
#include "operator/worker_allocation.h"

enum { KL_JOB_PHASES = 4 };

/* Zeroed is empty. One thread writes it, and any may read it. */
typedef struct {
    _Atomic uint64_t jobs[KL_JOB_PHASES], running_workers, wanted_workers;
    _Atomic uint64_t rounds, failed_writes, replaced_pods;
} kl_operator_metrics;

/* Call it once in each round, with all the jobs. */
void kl_operator_metrics_count(kl_operator_metrics *metrics, const kl_elastic_job *jobs, size_t count);
void kl_operator_metrics_write(const kl_operator_metrics *metrics, kl_buf *out);

#endif

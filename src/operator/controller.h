/* controller.h: the operator. It keeps nothing that it cannot read back from the cluster, and no job's
 * training waits for it. */
#ifndef KL_OPERATOR_CONTROLLER_H
#define KL_OPERATOR_CONTROLLER_H

#include <signal.h>
#include <stdatomic.h>

#include "kube/api_client.h"
#include "operator/metrics.h"

typedef struct {
    /* NULL means all. With one namespace the operator sees no nodes, so every job gets its maximum of
     * workers. */
    const char *namespace;
    double max_load; /* Elastic jobs may fill this share of the cluster's CPU and memory. */
    const volatile sig_atomic_t *stop;
    atomic_bool *ready; /* This is set while the operator's view of the cluster is up to date. */
    kl_operator_metrics *metrics;
    const kl_log *log;
} kl_controller_options;

/* Returns once it is told to stop. */
kl_code kl_controller_run(kl_kube *kube, const kl_controller_options *options, kl_error *err);

#endif

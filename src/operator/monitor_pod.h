/* monitor_pod.h: one job's monitor pod. It copies the master's report into the job's record, where it can be
 * read from outside the cluster, and ends the job, so that none needs the operator to finish. */
#ifndef KL_OPERATOR_MONITOR_POD_H
#define KL_OPERATOR_MONITOR_POD_H

#include <signal.h>

#include "kube/api_client.h"
#include "storage/storage.h"

typedef struct {
    const char *name, *namespace;
    /* This reads the status of the job in the folder, as kl_status_now does. */
    kl_code (*read_status)(kl_storage *storage, json_t **out, kl_error *err);
    /* Asks the job in the folder to use so many servers. */
    kl_code (*ask_for_servers)(kl_storage *storage, uint32_t servers, kl_error *err);
    const volatile sig_atomic_t *stop;
    const kl_log *log;
} kl_monitor_options;

/* Returns once the job has ended, with KL_EFAILED if it failed, or when told to stop. */
kl_code kl_monitor_run(kl_kube *kube, const kl_monitor_options *options, kl_error *err);

/* Adds the extra fields that status.h describes to a master's report. `last` is the report before it, or
 * NULL. */
void kl_monitor_stamp(json_t *status, const json_t *last, int64_t now_s);

#endif

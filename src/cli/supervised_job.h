/* supervised_job.h: what `train` and `run` share: the flags of a supervised job, running it, and its result.
 */
#ifndef KL_CLI_SUPERVISED_JOB_H
#define KL_CLI_SUPERVISED_JOB_H

#include "cli/common.h"
#include "cli/progress.h"
#include "data/formats/copy_permissions.h"
#include "master/master.h"
#include "monitor/routes.h"
#include "supervisor/supervisor.h"

enum { KL_LOCAL_FLAG_GROUPS = 7 };
#define KL_WORKERS_NOT_GIVEN UINT32_MAX

typedef struct {
    const char *out, *store, *strategy, *http, *host_list;
    kl_policy policy;
    uint64_t server_memory_bytes, chaos_ms;
    bool json, quiet;
    kl_strings master_flags;    /* The flags that are passed on to each master, as they were given. */
    const json_t *parent;       /* It comes from kl_parent_choose, and is NULL if there is none. */
    kl_permissions permissions; /* A new folder is no more open than this, or than the parent. */
    kl_buf advice;              /* It is printed after an error. */

    kl_storage storage; /* This is `out`, once the job has been opened. */
    kl_hosts hosts;
    kl_folder_lock lock;
    uint64_t id;
    bool was_done; /* The job was done before this run began. */
    kl_supervised supervised;
    kl_progress progress;
    kl_routes *routes;
} kl_supervised_job;

/* Sets the defaults, and fills the groups. The caller frees `master_flags`, even if the job is never opened.
 */
void kl_supervised_job_init(kl_supervised_job *job, kl_flag_group groups[KL_LOCAL_FLAG_GROUPS]);
/* Returns the fewest workers that the flags allow, for a job that is not told how many. */
uint32_t kl_supervised_job_least_workers(const kl_supervised_job *job);
/* Checks the flags and the store, then makes the folder and locks it. */
kl_code kl_supervised_job_open(kl_supervised_job *job, kl_error *err);
/* Runs the job. `worker` is the workers' command or, with `own`, the arguments of `kilter worker`. Each
 * worker computes on `threads` threads. */
kl_code kl_supervised_job_run(kl_supervised_job *job, const kl_strings *worker, bool own, uint32_t threads,
                              kl_error *err);
/* Gives the result of a job that is done. The caller owns *out. */
kl_code kl_supervised_job_result(kl_supervised_job *job, json_t **out, kl_error *err);
/* Prints the result, the error or the stop, according to `code`. It then unlocks the folder, and returns the
 * exit status. */
int kl_supervised_job_close(kl_supervised_job *job, kl_code code, const kl_error *err, const json_t *result);

#endif

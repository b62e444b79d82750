/* config.h: what a supervisor is asked to run. The caller keeps all of it alive while the supervisor runs. */
#ifndef KL_SUPERVISOR_CONFIG_H
#define KL_SUPERVISOR_CONFIG_H

#include <jansson.h>

#include "job/job_lock.h"
#include "placement/hosts.h"
#include "proto/message.h"
#include "storage/storage.h"
#include "supervisor/child.h"

typedef struct {
    const kl_folder_lock *lock;
    kl_storage *storage;    /* The job's folder, by its absolute path. The caller has made and locked it. */
    uint64_t job_id;        /* If the folder stops holding this job, every process is killed. */
    kl_strings argv[3];     /* The command of each kl_role. */
    uint32_t counts[3];     /* How many processes of each kl_role to start with. */
    kl_strings environment; /* Changes to the processes' environment, as in kl_process_options. */
    bool own_workers;  /* The workers are `kilter worker`, which has nothing to do once the job is done. */
    uint64_t chaos_ms; /* Unless it is 0, a random process is killed this often. */
    pid_t parent;      /* Unless it is 0, the job is stopped when this is no longer our parent. */

    const kl_hosts *hosts; /* Where the workers and servers run, or NULL for this machine. */
    const char *program;   /* The path of Kilter itself, as it stands in `argv`. */
    const char *store;     /* The URL of the masters' store, or NULL for the embedded one. */
    uint64_t timeout_ms;   /* The silence after which a process counts as lost. */

    kl_log log;
    void *context;      /* It is passed to `line` and `progress`. */
    kl_line_sink *line; /* It gets each line that a process prints. */
    /* It is called up to ten times a second. `status` is borrowed, and is NULL once the run has ended. */
    void (*progress)(void *context, const json_t *status);
} kl_supervision;

#endif

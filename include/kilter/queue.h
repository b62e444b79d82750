/* queue.h: a trainer's side of the task queue of Paddle's mode, and the same records from local files.
 *
 * Records come a chunk at a time: each is a little-endian u32 length and that many bytes. They are borrowed
 * until the next call. One thread at a time per object. A forked child opens a queue of its own. */
#ifndef KILTER_QUEUE_H
#define KILTER_QUEUE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kilter/error.h"

typedef struct kl_queue kl_queue;

typedef struct {
    const char *endpoints; /* of etcd: "http://HOST:PORT[,...][/NAME]"; or NULL, and */
    const char *address;   /* the master's "HOST:PORT" */
    uint32_t patience_ms;  /* after which a call that waits gives KL_EAGAIN; 0: never */
    uint32_t complaint_ms; /* without a master, after which that is logged; 0: 5 s */
    /* A number shared by queues that one program reads in turn; 0 stands for the calling thread. A pass ends
     * early for one that would have to wait for another's task. */
    uint64_t group;
    kl_log log;
} kl_queue_options;

/* Calls wait for the master, through its restarts. The caller owns *out, which is NULL on failure. */
KL_API kl_code kl_queue_open(const kl_queue_options *options, kl_queue **out, kl_error *err);
KL_API void kl_queue_close(kl_queue *queue); /* gives back its task; accepts NULL */

/* Patterns expand on the master's machine. Only the job's first success counts. */
KL_API kl_code kl_queue_set_dataset(kl_queue *queue, const char *const *patterns, size_t count,
                                    kl_error *err);
/* The pass that the job has reached, from 0. */
KL_API kl_code kl_queue_pass(kl_queue *queue, uint32_t *pass, kl_error *err);
/* For a trainer that finds its first pass made already: KL_ECONFLICT if an earlier run made it, and KL_OK if
 * this trainer only joins its own run late. `has_finished` says that this process has been through its passes
 * before, and so is running the job again. */
KL_API kl_code kl_queue_check_run(kl_queue *queue, bool has_finished, kl_error *err);

/* Finishes the last task, and takes another of that pass. *got is false once all of its tasks, whoever holds
 * them, are finished. A task that cannot be read is logged and reported; beyond the master's limit of
 * failures that gives KL_EDATA, unless the master discards such tasks. */
KL_API kl_code kl_queue_next_task(kl_queue *queue, uint32_t pass, bool *got, kl_error *err);
/* The task's next chunk; *size is 0 after the last. A failure counts against the task. */
KL_API kl_code kl_queue_read(kl_queue *queue, const void **records, size_t *size, kl_error *err);
/* The next call will return the task and not finish it. With a `cause`, that counts as one of its failures.
 */
KL_API void kl_queue_give_back(kl_queue *queue, const char *cause);

/* Granted unless another trainer was granted it less than its block_ms ago. */
KL_API kl_code kl_queue_request_save(kl_queue *queue, const char *trainer, uint32_t block_ms, bool *granted,
                                     kl_error *err);

typedef struct kl_recordio kl_recordio;

/* The caller owns *out, which is NULL on failure. `log` may be NULL. */
KL_API kl_code kl_recordio_open(const char *const *patterns, size_t count, const kl_log *log,
                                kl_recordio **out, kl_error *err);
KL_API kl_code kl_recordio_read(kl_recordio *files, const void **records, size_t *size, kl_error *err);
KL_API void kl_recordio_close(kl_recordio *files); /* accepts NULL */

#endif

/* status.h: what people are told: the status, the result, and why a job stands still. It decides nothing. */
#ifndef KL_MASTER_STATUS_H
#define KL_MASTER_STATUS_H

#include "master/view.h"

/* The caller owns what these return, which is NULL if memory runs out. The result's hash is still null. */
json_t *kl_describe_status(const kl_master_view *view);
json_t *kl_describe_result(const kl_master_view *view);

/* Keeps the status file up to date. */
typedef struct {
    kl_context *ctx;
    uint64_t due_us, warned_us;
    kl_master_task task; /* Its code is KL_EFAILED if the folder is no longer this job's. */
    json_t *status;      /* The last one that was made. It never changes, so it may be shared. */
    uint64_t written_us;
    bool has_news; /* Something has happened since the last write. */
    bool has_no_workers;
    bool found_done; /* Set by the task: there are no workers, and the folder has the job's result. */
} kl_status_writer;

void kl_status_writer_free(kl_status_writer *writer);
/* Writes the status if that is due, and logs what a stalled job waits for. Call it on every tick. */
void kl_status_writer_poll(kl_status_writer *writer, const kl_master_view *view);

#endif

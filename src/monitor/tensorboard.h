/* tensorboard.h: a job's losses and epochs as the event files that TensorBoard reads.
 *
 * Each master writes a file of its own, and goes on after the last step in the earlier ones. So a step is
 * there once, for any reader, however often it is replayed. */
#ifndef KL_MONITOR_TENSORBOARD_H
#define KL_MONITOR_TENSORBOARD_H

#include "base/codec.h"
#include "storage/storage.h"

/* A zeroed one owns nothing. */
typedef struct {
    kl_storage storage;
    uint32_t files;                /* The highest file number in use. */
    kl_file *file;                 /* It is NULL until there is something to write. */
    int64_t loss_step, epoch_step; /* The last steps that have been added. */
    kl_buf pending;
    kl_buf object; /* A bucket cannot append, so this is all of the present file, which is put again. */
} kl_tensorboard;

/* Reads what earlier masters wrote in that job's folder. It is open even after a failure. */
kl_code kl_tensorboard_open(kl_tensorboard *board, const char *job_folder, kl_error *err);
void kl_tensorboard_close(kl_tensorboard *board);

/* `losses` holds one float32 for each of the steps that end at `step`. Of a job with over a million steps, a
 * million are kept. */
void kl_tensorboard_add_losses(kl_tensorboard *board, double time_s, int64_t step, kl_span losses,
                               int64_t total_steps);
void kl_tensorboard_add_epoch(kl_tensorboard *board, double time_s, json_t *record);
/* What a failure could not write is dropped. */
kl_code kl_tensorboard_save(kl_tensorboard *board, double time_s, kl_error *err);

#endif

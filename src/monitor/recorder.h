/* recorder.h: writes a master's news into the job's history and TensorBoard's files, on a thread of its own,
 * so that no step waits for the disk. What goes wrong is logged, and never fails the job. */
#ifndef KL_MONITOR_RECORDER_H
#define KL_MONITOR_RECORDER_H

#include <jansson.h>

#include "base/codec.h"
#include "storage/storage.h"

typedef struct kl_recorder kl_recorder;

/* How the job stands. All of it is borrowed. */
typedef struct {
    json_t *status; /* must never change again; may be NULL */
    int64_t step;
    kl_span losses; /* the f32 of the latest steps, up to `step` */
    bool trained;   /* no step is left */
} kl_history_update;

/* `folder` and `log` must outlive it. The caller owns *out, which is NULL on failure. */
kl_code kl_recorder_open(kl_storage *storage, uint32_t term, const kl_log *log, kl_recorder **out,
                         kl_error *err);
/* Never waits, and may be called at every event: it takes an offer a few times a second. Losses must be
 * offered again until they are kept. */
void kl_recorder_offer(kl_recorder *recorder, kl_history_update update, uint64_t now_us);
int64_t kl_recorder_kept_step(const kl_recorder *recorder);
/* Records the end, with the last status in place of the glance's, and waits for that. No offer may follow. */
void kl_recorder_finish(kl_recorder *recorder, kl_history_update update, json_t *status);
void kl_recorder_close(kl_recorder *recorder); /* accepts NULL */

#endif

/* recorder.h: writes a master's progress into the job's history and TensorBoard's files, on a thread of its
 * own, so that no step waits for the disk. What goes wrong is logged, and never fails the job. */
#ifndef KL_MONITOR_RECORDER_H
#define KL_MONITOR_RECORDER_H

#include <jansson.h>

#include "base/codec.h"
#include "storage/storage.h"

typedef struct kl_recorder kl_recorder;

/* This says how the job stands. All of it is borrowed. */
typedef struct {
    json_t *status; /* It may be NULL, and must never change again. */
    int64_t step;
    kl_span losses; /* One float32 for each of the latest steps, up to `step`. */
    bool trained;   /* No step is left. */
} kl_history_update;

/* `storage` and `log` must outlive the recorder. The caller owns *out, which is NULL on failure. */
kl_code kl_recorder_open(kl_storage *storage, uint32_t term, const kl_log *log, kl_recorder **out,
                         kl_error *err);
/* This never waits, and may be called at every event: it takes an offer only a few times a second. Losses
 * must be offered again until they are kept. */
void kl_recorder_offer(kl_recorder *recorder, kl_history_update update, uint64_t now_us);
int64_t kl_recorder_kept_step(const kl_recorder *recorder);
/* Records the end, with the last status in place of the update's, and waits until that is written. No offer
 * may follow. */
void kl_recorder_finish(kl_recorder *recorder, kl_history_update update, json_t *status);
/* It accepts NULL. */
void kl_recorder_close(kl_recorder *recorder);

#endif

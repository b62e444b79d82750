/* history.h: a job's curves and events, in a file of bounded size that outlives its masters. docs/formats.md
 * describes it.
 *
 * It only grows forwards: a step or an epoch that is replayed keeps what was first recorded of it. */
#ifndef KL_MONITOR_HISTORY_H
#define KL_MONITOR_HISTORY_H

#include "base/codec.h"
#include "base/fs.h"

enum { KL_HISTORY_SERIES = 4 };

/* The history, as the one master that writes it holds it. A zeroed one owns nothing. */
typedef struct {
    const char *folder;
    json_t *json;
    size_t saved[KL_HISTORY_SERIES]; /* How many rows of each series are up to date in the file. */
    bool changed;
    bool taken;            /* It has been saved in this term. */
    uint64_t file_bytes;   /* It is 0 if the file must be written afresh. */
    uint64_t append_bytes; /* What has been appended since it was last written afresh. */
} kl_history;

/* The caller owns *out, which is NULL on failure. It has every series, and all are empty if there is no file.
 * The code is KL_ECONFLICT if a newer Kilter wrote the file, and KL_ECORRUPT if not even its first line can
 * be used. */
kl_code kl_history_read(const char *folder, json_t **out, kl_error *err);

/* Takes the folder's history over, for a master of that term. After KL_ECORRUPT it is open, and empty. */
kl_code kl_history_open(kl_history *history, const char *folder, uint32_t term, kl_error *err);
void kl_history_close(kl_history *history);
/* Returns whether the master of a later term has taken the history over. */
bool kl_history_is_superseded(kl_history *history);

/* `losses` holds one float32 for each of the steps that end at `step`. */
void kl_history_add_losses(kl_history *history, int64_t step, kl_span losses);
/* Adds the speed and the events from a master's status. */
void kl_history_add_status(kl_history *history, const json_t *status);
/* The period (job/sampler.h) of a record or a status. It is the epoch, unless the job evaluates by steps. */
int64_t kl_history_period(const json_t *json);
void kl_history_add_epoch(kl_history *history, json_t *record);
/* After a failure nothing is lost: the next call writes it all. */
kl_code kl_history_save(kl_history *history, kl_error *err);

#endif

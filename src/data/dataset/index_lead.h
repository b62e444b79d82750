/* index_lead.h: chooses the process that leads the indexing of a data set in a bucket (shared_parse.h). The
 * lead rewrites one object now and then, and is replaced once that stands still. Two leads at once only waste
 * work. */
#ifndef KL_DATA_DATASET_INDEX_LEAD_H
#define KL_DATA_DATASET_INDEX_LEAD_H

#include "base/thread.h"
#include "storage/storage.h"

/* Set the first two fields, and zero the rest. It must not move. */
typedef struct {
    kl_storage *storage;
    const char *prefix;
    _Atomic uint64_t least_rows; /* The lead sets it, and the others learn it. */
    bool is_leading;
    uint64_t id, beats;
    uint64_t seen, seen_ms, takeovers; /* The hash of the lead's last beat, and what has happened since. */
    kl_thread heartbeat;
} kl_index_lead;

/* Takes the lead if nobody has it, or else notes how the lead is doing. */
kl_code kl_index_lead_poll(kl_index_lead *lead, kl_error *err);
/* Gives up the lead, if this process has it. */
void kl_index_lead_end(kl_index_lead *lead);

#endif

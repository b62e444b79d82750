/* history_feed.c: what the master keeps for the job's history and its live page. Nothing here decides
 * anything. */
#include <math.h>
#include <string.h>

#include "base/json.h"
#include "master/state.h"

/* Commits must stay small however long the disk hangs: beyond this, the oldest losses go unrecorded. */
enum { MOST_UNKEPT_LOSSES = 8192 };

void kl_master_note_step_loss(kl_master *m, double loss) {
    kl_buf *losses = &m->commit.losses;
    int64_t unkept = KL_MAX(m->commit.step - m->report.process_facts.kept_step, 0);
    int64_t steps = KL_MIN(m->step.stride, MOST_UNKEPT_LOSSES);
    size_t keep_bytes = (size_t)KL_MIN(unkept, MOST_UNKEPT_LOSSES - steps) * sizeof(float);
    if (losses->size > keep_bytes) {
        memmove(losses->data, losses->data + losses->size - keep_bytes, keep_bytes);
        losses->size = keep_bytes;
    }
    while (steps--) kl_write_bytes(losses, &(float){(float)loss}, sizeof(float));
    if (losses->failed) kl_buf_free(losses);
}

void kl_master_add_usage(json_t *process, kl_usage usage) {
    if (!usage.memory_bytes) return;
    json_object_set_new(process, "cpu", kl_json_real(round(usage.cores * 1000) / 1000));
    json_object_set_new(process, "memory_bytes", json_integer((json_int_t)usage.memory_bytes));
}

kl_history_update kl_master_history_update(kl_master *m, kl_process_facts facts) {
    m->report.process_facts = facts;
    return (kl_history_update){m->report.writing, m->commit.step, kl_span_of(&m->commit.losses),
                               m->spec && kl_master_is_finished(m)};
}

/* async.c: leasing in async mode, where each lane goes at its own pace within an epoch, one slot at a time.
 */
#include "master/state.h"
#include "proto/rule_switches.h"

enum { FURTHEST_AHEAD = 8 }; /* steps, before a worker leaves its own lanes to help the slowest */

/* The oldest lease may yet be overtaken by all the others, and by the new one. */
static bool is_within_bound(const kl_master *m) {
    if (!m->step.granted.count || !kl_obeys(m->io, KL_RULE_STALENESS)) return true;
    return m->commit.step - m->step.granted.at[0].version + (int64_t)m->step.granted.count <=
           m->spec->job.staleness;
}

/* The free lane that is furthest behind, or -1. A worker prefers its own lanes, whose data it has in memory.
 */
static int choose_lane(const kl_master *m, size_t worker) {
    const kl_job *job = &m->spec->job;
    const uint32_t *cursors = m->commit.cursors.at;
    uint64_t end = kl_sampler_epoch_steps(job) * (kl_sampler_epochs_done(job, m->commit.step) + 1);
    bool leased[KL_MAX_SLOTS] = {false};
    for (size_t g = 0; g < m->step.granted.count; g++) leased[m->step.granted.at[g].attempt.first] = true;
    int any = -1, own = -1;
    for (uint32_t lane = 0; lane < job->slots; lane++) {
        if (leased[lane] || cursors[lane] == end) continue;
        if (any < 0 || cursors[lane] < cursors[any]) any = (int)lane;
        if (lane % m->workers.count == worker && (own < 0 || cursors[lane] < cursors[own])) own = (int)lane;
    }
    return own >= 0 && cursors[own] < cursors[any] + FURTHEST_AHEAD ? own : any;
}

static bool lease_a_lane(kl_master *m, size_t worker) {
    int lane = is_within_bound(m) ? choose_lane(m, worker) : -1;
    if (lane < 0 || !kl_master_grant(m, m->workers.at[worker], (int64_t)m->commit.cursors.at[lane] + 1,
                                     (uint32_t)lane, 1, 1))
        return false;
    kl_master_send_leases(m, m->step.granted.count - 1);
    return true;
}

/* Only when it keeps another worker idle. Patience doubles, in case all slots have become slower. */
static bool withdraw_late_lease(kl_master *m) {
    if (!m->step.granted.count || !m->step.granted.at[0].late) return false;
    m->step.slot_us = m->step.slot_us ? 2 * m->step.slot_us : m->io->now_us - m->step.granted.at[0].start_us;
    kl_list_remove(&m->step.granted, 0);
    return true;
}

/* Workers that have failed come last, and when the bound holds some back, the others take turns. */
void kl_master_schedule_lanes(kl_master *m) {
    size_t count = m->workers.count, start = (size_t)m->step.next_attempt;
    for (size_t turn = 0; count && turn < 2 * count && m->phase == KL_LEASING; turn++) {
        size_t index = (start + turn) % count;
        const kl_member *worker = m->workers.at[index];
        if (worker->busy || worker->leaving || worker->failed != (turn >= count)) continue;
        if (!lease_a_lane(m, index) && !(withdraw_late_lease(m) && lease_a_lane(m, index))) return;
    }
}

/* stragglers.c: when a lease is late, so that an idle worker gets it too, and naming the workers that hang. A
 * late lease stays valid, so a worker that is only slow loses nothing, and one that is alone is left to
 * finish.
 */
#include "master/state.h"
#include "proto/rule_switches.h"

enum {
    LATE_US = 50000, /* A lease is late after this, plus LATE_TIMES its usual time. */
    LATE_TIMES = 4,
    COMPUTING_TIMEOUTS = 10,
    MOST_DOUBLINGS = 20,
    REMARKABLE_AT_END_US = 1000000,
};

static const double idle_cores = 0.02;

uint64_t kl_master_late_us(const kl_master *m, uint32_t slots) {
    return LATE_US + LATE_TIMES * m->step.slot_us * slots;
}

static uint64_t hang_us(const kl_master *m) { return KL_HANG_TIMEOUTS * kl_master_timeout_us(m); }

/* An evaluation may have side effects, so it is run twice only on good evidence. The first has no usual time:
 * while its worker computes, it may take as long as the epoch's training would take that worker. */
static uint64_t evaluation_patience_us(const kl_master *m, const kl_member *worker) {
    if (m->step.evaluation_us || worker->usage.cores < idle_cores)
        return hang_us(m) + LATE_TIMES * m->step.evaluation_us;
    uint64_t epoch_us = kl_sampler_epoch_steps(&m->spec->job) * m->spec->job.slots * m->step.slot_us;
    return KL_MAX(COMPUTING_TIMEOUTS * kl_master_timeout_us(m), epoch_us);
}

/* Where there is no usual time, each further worker gets twice as long, in case the work is slow for all. */
static uint64_t patience_us(const kl_master *m, const kl_granted *granted, uint32_t late_before) {
    if (m->step.work == KL_TRAIN && m->step.slot_us) return kl_master_late_us(m, granted->queued);
    if (!kl_obeys(m->io, KL_RULE_PASS_BY)) return UINT64_MAX;
    uint64_t first_us = m->step.work == KL_EVALUATE ? evaluation_patience_us(m, granted->worker) : hang_us(m);
    return first_us << KL_MIN(late_before, MOST_DOUBLINGS);
}

/* A slot that is on trial would only take a second worker with it. */
void kl_master_find_stragglers(kl_master *m) {
    uint32_t late = 0;
    for (size_t g = 0; g < m->step.granted.count; g++) {
        kl_granted *granted = &m->step.granted.at[g];
        if (!granted->worker) continue;
        late += granted->late;
        uint64_t age_us = m->io->now_us - granted->start_us;
        if (granted->late || age_us < KL_MAX(patience_us(m, granted, late), m->poison.pause_us)) continue;
        granted->late = m->step.open = true;
    }
}

static bool is_awaited(const kl_master *m, const kl_member *worker) {
    for (size_t g = 0; g < m->step.granted.count; g++)
        if (m->step.granted.at[g].worker == worker) return true;
    return false;
}

/* At the job's end there is no later chance, so a shorter wait is enough. */
void kl_master_name_if_hung(kl_master *m, kl_member *worker) {
    kl_assignment *held = &worker->dealt;
    uint64_t age_us = m->io->now_us - held->since_us;
    uint64_t remarkable_us = m->phase == KL_OVER ? REMARKABLE_AT_END_US : hang_us(m);
    if (!held->end || held->named || age_us < remarkable_us || is_awaited(m, worker)) return;
    held->named = true;
    kl_path work = held->work == KL_INITIALISE ? kl_path_of("sending the initial weights")
                   : held->work == KL_EVALUATE ? kl_path_of("an evaluation")
                                               : kl_path_of("step %lld", (long long)held->step);
    kl_master_event(m, "stuck", "%s has not finished %s after %.0f s, and is passed by",
                    kl_master_name(m, worker).text, work.text, (double)age_us / 1e6);
}

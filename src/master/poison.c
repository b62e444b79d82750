/* poison.c: finding the slot that kills every worker that takes it, without blaming one for preemptions.
 *
 * Only a supervisor can say that a worker crashed. To the master, the OOM killer and a preemption both look
 * like a connection that closes. But a preemption strikes a worker whatever it is doing, and a poison slot
 * only the worker that has it. So once a slot has lost a few workers in turn, the master leaves all workers
 * idle before each further try, for longer than any of them lasted with it. If an idle worker is lost, the
 * slot is cleared. It is poison if workers always outlive the pause, and never the slot. */
#include "base/json.h"
#include "job/describe_slot.h"
#include "master/state.h"
#include "proto/rule_switches.h"

enum {
    POISON_CRASHES = 3,
    KILLS_BEFORE_PAUSING = 3,
    POISON_KILLS = 10,
    SHORTEST_PAUSE_US = 200000,
    MOST_STRIKES = 256,
};

static bool is_same_slot(const kl_assignment *a, const kl_assignment *b) {
    return a->work == b->work && a->step == b->step && a->first == b->first && a->end == b->end;
}

static bool is_alone(const kl_assignment *assignment) { return assignment->end == assignment->first + 1; }

/* What the strikes against one slot add up to. */
typedef struct {
    uint32_t crashes;
    uint32_t
        kills; /* Workers that had it at the same time count once, as one event may have taken them all. */
    uint64_t last_kill_us, longest_us;
} evidence;

static evidence weigh(const kl_master *m, const kl_assignment *slot) {
    evidence found = {0};
    for (size_t i = 0; i < m->poison.strikes.count; i++) {
        const kl_strike *strike = &m->poison.strikes.at[i];
        if (!is_same_slot(&strike->held, slot)) continue;
        found.crashes += strike->crashed || !kl_obeys(m->io, KL_RULE_PREEMPTION);
        if (!strike->killed || strike->held.since_us < found.last_kill_us) continue;
        found.kills++;
        found.last_kill_us = strike->lost_us;
        found.longest_us = KL_MAX(found.longest_us, strike->lost_us - strike->held.since_us);
    }
    return found;
}

static kl_path name_slot(const kl_master *m, const kl_assignment *slot) {
    if (slot->work == KL_INITIALISE) return kl_path_of("sending the initial weights");
    uint32_t epoch =
        kl_sampler_task(&m->spec->job, (uint64_t)slot->step, slot->stride, slot->first).epoch + 1;
    if (slot->work == KL_EVALUATE) return kl_path_of("the evaluation of epoch %u", epoch);
    return kl_path_of("slot %u of step %lld (epoch %u)", slot->first, (long long)slot->step, epoch);
}

static kl_path name_records(const kl_master *m, const kl_assignment *slot) {
    if (slot->work != KL_TRAIN) return (kl_path){""};
    return kl_name_records(&m->spec->job, (uint64_t)slot->step, slot->stride, slot->first);
}

/* A supervisor adds the records itself, since it may know their files and lines. */
static void convict(kl_master *m, const kl_assignment *slot, const char *deed) {
    if (slot->work == KL_TRAIN)
        m->control.record.poison = (kl_poison_slot){slot->step, slot->stride, slot->first};
    kl_master_fail(m, KL_EFAILED, "%s %s%s", name_slot(m, slot).text, deed,
                   m->config.supervised ? "" : name_records(m, slot).text);
}

static void judge(kl_master *m, const kl_assignment *slot) {
    if (!is_alone(slot) || m->phase == KL_OVER) return;
    evidence found = weigh(m, slot);
    if (found.crashes >= POISON_CRASHES)
        convict(m, slot, kl_path_of("crashed %d workers in turn", POISON_CRASHES).text);
    else if (found.kills >= POISON_KILLS && kl_obeys(m->io, KL_RULE_KILLER_SLOT))
        convict(m, slot,
                kl_path_of("ended %d workers in turn, while no idle worker was lost (see whether it runs out "
                           "of memory, or makes the program exit)",
                           POISON_KILLS)
                    .text);
}

/* In async mode any lane's step may be under way. */
static bool is_current(const kl_master *m, const kl_assignment *held) {
    if (held->work != m->step.work) return false;
    if (!kl_master_schedules_lanes(m)) return held->step == m->step.number;
    return held->first < m->commit.cursors.count && held->step == m->commit.cursors.at[held->first] + 1;
}

/* Of the slots that are under way, the one with the most kills goes on trial. */
static void choose_trial(kl_master *m) {
    m->poison.pause_us = 0;
    uint32_t most_kills = KILLS_BEFORE_PAUSING - 1;
    for (size_t i = 0; i < m->poison.strikes.count && kl_obeys(m->io, KL_RULE_IDLE_CONTROL); i++) {
        const kl_assignment *slot = &m->poison.strikes.at[i].held;
        if (!is_alone(slot) || !is_current(m, slot)) continue;
        evidence found = weigh(m, slot);
        if (found.kills <= most_kills) continue;
        most_kills = found.kills;
        m->poison.accused = *slot;
        m->poison.pause_us = KL_MAX(2 * found.longest_us, SHORTEST_PAUSE_US);
    }
}

void kl_master_recall_suspects(kl_master *m) {
    for (uint32_t s = 0; s < m->step.slot_count; s++) m->step.slots[s].suspect = false;
    for (size_t i = 0; i < m->poison.strikes.count; i++) {
        const kl_assignment *held = &m->poison.strikes.at[i].held;
        for (uint32_t s = held->first; is_current(m, held) && s < held->end; s++)
            m->step.slots[s].suspect = true;
    }
    choose_trial(m);
}

void kl_master_note_lost_worker(kl_master *m, const kl_member *worker) {
    bool killed = worker->hung_up && !worker->leaving && !worker->preempted;
    if (killed) m->poison.quiet_us = m->io->now_us;
    if (killed && !worker->busy && kl_obeys(m->io, KL_RULE_IDLE_CONTROL))
        for (size_t i = 0; i < m->poison.strikes.count; i++) m->poison.strikes.at[i].killed = false;
    if (worker->dealt.end) {
        kl_strike strike = {.worker = worker->id,
                            .launch = worker->launch,
                            .held = worker->dealt,
                            .lost_us = m->io->now_us,
                            .killed = killed};
        if (m->poison.strikes.count == MOST_STRIKES) kl_list_remove(&m->poison.strikes, 0);
        if (kl_master_need(m, kl_list_push(&m->poison.strikes, strike))) judge(m, &strike.held);
    }
    if (m->phase == KL_LEASING) kl_master_recall_suspects(m);
}

void kl_master_note_returned_worker(kl_master *m, uint64_t id) {
    for (size_t i = 0; i < m->poison.strikes.count; i++)
        if (m->poison.strikes.at[i].worker == id) m->poison.strikes.at[i].killed = false;
    if (m->phase == KL_LEASING) choose_trial(m);
}

void kl_master_clear_slots(kl_master *m, int64_t step, kl_attempt done) {
    for (size_t i = m->poison.strikes.count; i--;) {
        const kl_assignment *held = &m->poison.strikes.at[i].held;
        if (held->work == m->step.work && held->step == step && held->first >= done.first &&
            held->end <= done.first + done.count)
            kl_list_remove(&m->poison.strikes, i);
    }
    if (m->poison.pause_us) choose_trial(m);
}

void kl_master_on_crash(kl_master *m, uint64_t launch) {
    for (size_t i = m->workers.count; launch && i--;)
        if (m->workers.at[i]->launch == launch) kl_master_evict(m, m->workers.at[i], "crashed");
    for (size_t i = m->poison.strikes.count; launch && i--;) {
        kl_strike *strike = &m->poison.strikes.at[i];
        if (strike->launch != launch) continue;
        strike->crashed = true;
        judge(m, &strike->held);
        return;
    }
}

void kl_master_on_preemption(kl_master *m, uint64_t launch) {
    for (size_t i = 0; launch && i < m->workers.count; i++)
        m->workers.at[i]->preempted |= m->workers.at[i]->launch == launch;
}

/* A pause shows nothing unless a worker lives through it, so it counts from when an idle one joined. */
bool kl_master_pauses_for_trial(const kl_master *m) {
    if (!m->poison.pause_us) return false;
    uint64_t since_us = m->io->now_us;
    for (size_t i = 0; i < m->workers.count; i++)
        if (!m->workers.at[i]->busy) since_us = KL_MIN(since_us, m->workers.at[i]->joined_us);
    return m->io->now_us - KL_MAX(since_us, m->poison.quiet_us) < m->poison.pause_us;
}

void kl_master_describe_poison(const kl_master *m, json_t *status) {
    if (m->control.record.poison.step)
        json_object_set_new(status, "poison", kl_poison_slot_to_json(m->control.record.poison));
    for (size_t i = m->poison.strikes.count; i--;) {
        const kl_assignment *slot = &m->poison.strikes.at[i].held;
        if (!is_alone(slot) || !is_current(m, slot)) continue;
        kl_path text = kl_path_of("%s%s", name_slot(m, slot).text, name_records(m, slot).text);
        json_object_set_new(status, "suspect", kl_json_text(text.text));
        return;
    }
}

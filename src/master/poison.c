#include "master/poison.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "job/describe_slot.h"
#include "master/task_kinds.h"
#include "proto/rule_switches.h"

enum {
    POISON_CRASHES = 3,
    KILLS_BEFORE_PAUSING = 3,
    POISON_KILLS = 10,
    SHORTEST_PAUSE_US = 200000,
    MOST_STRIKES = 256,
};

void kl_poison_free(kl_poison *p) { free(p->strikes.at); }

static bool is_same_slot(const kl_assignment *a, const kl_assignment *b) {
    return a->work == b->work && a->step == b->step && a->first == b->first && a->end == b->end;
}

static bool is_alone(const kl_assignment *assignment) { return assignment->end == assignment->first + 1; }

/* What the strikes against one slot add up to. Workers that had it at the same time count as one kill, as
 * one event may have taken them all. */
typedef struct {
    uint32_t crashes, kills;
    uint64_t last_kill_us;
    uint64_t longest_us; /* This is the longest that a worker lasted with the slot. */
    uint64_t gap_us;     /* This is the longest that one lasted after the kill before, pauses included. */
} evidence;

static evidence weigh(const kl_poison *p, const kl_assignment *slot) {
    evidence found = {0};
    for (size_t i = 0; i < p->strikes.count; i++) {
        const kl_strike *strike = &p->strikes.at[i];
        if (!is_same_slot(&strike->held, slot)) continue;
        found.crashes += strike->crashed || !kl_obeys(p->ctx->io, KL_RULE_PREEMPTION);
        if (!strike->killed || strike->held.since_us < found.last_kill_us) continue;
        if (found.kills++)
            found.gap_us =
                KL_MAX(found.gap_us, strike->lost_us - KL_MAX(strike->joined_us, found.last_kill_us));
        found.last_kill_us = strike->lost_us;
        found.longest_us = KL_MAX(found.longest_us, strike->lost_us - strike->held.since_us);
    }
    return found;
}

static kl_path name_slot(const kl_job *job, const kl_assignment *slot) {
    if (slot->work != KL_TRAIN) return kl_task_name(slot->work, slot->step);
    uint32_t epoch = kl_sampler_task(job, (uint64_t)slot->step, slot->stride, slot->first).epoch + 1;
    return kl_path_of("slot %u of step %lld (epoch %u)", slot->first, (long long)slot->step, epoch);
}

static kl_path name_records(const kl_job *job, const kl_assignment *slot) {
    if (slot->work != KL_TRAIN) return (kl_path){""};
    return kl_name_records(job, (uint64_t)slot->step, slot->stride, slot->first);
}

/* A supervisor names the records itself, since it may know their files and lines. */
static void convict(kl_context *ctx, const kl_assignment *slot, const char *deed) {
    if (slot->work == KL_TRAIN)
        ctx->control.record.poison = (kl_poison_slot){slot->step, slot->stride, slot->first};
    kl_context_fail(ctx, KL_EFAILED, "%s %s%s", name_slot(&ctx->spec->job, slot).text, deed,
                    ctx->config.supervised ? "" : name_records(&ctx->spec->job, slot).text);
}

static void judge(kl_poison *p, const kl_assignment *slot) {
    if (!is_alone(slot) || p->ctx->failure.code) return;
    evidence found = weigh(p, slot);
    if (found.crashes >= POISON_CRASHES)
        convict(p->ctx, slot, kl_path_of("crashed %d workers in turn", POISON_CRASHES).text);
    else if (found.kills >= POISON_KILLS && kl_obeys(p->ctx->io, KL_RULE_KILLER_SLOT))
        convict(p->ctx, slot,
                kl_path_of("ended %d workers in turn, while no idle worker was lost (see whether it runs out "
                           "of memory, or makes the program exit)",
                           POISON_KILLS)
                    .text);
}

/* Whether these slots are still to be computed. In async mode, each lane is at a step of its own. */
static bool is_current(const kl_context *ctx, const kl_assignment *held) {
    if (held->work != ctx->step->plan.work) return false;
    if (!ctx->step->per_lane) return held->step == ctx->step->plan.number;
    return held->first < ctx->commit->cursors.count && held->step == ctx->commit->cursors.at[held->first] + 1;
}

/* Of the slots that are still to be computed, the one with the most kills goes on trial. */
static void choose_trial(kl_poison *p) {
    p->pause_us = 0;
    uint32_t most_kills = KILLS_BEFORE_PAUSING - 1;
    for (size_t i = 0; i < p->strikes.count && kl_obeys(p->ctx->io, KL_RULE_IDLE_CONTROL); i++) {
        const kl_assignment *slot = &p->strikes.at[i].held;
        if (!is_alone(slot) || !is_current(p->ctx, slot)) continue;
        evidence found = weigh(p, slot);
        if (found.kills <= most_kills) continue;
        most_kills = found.kills;
        p->accused = slot->first;
        p->pause_us = KL_MAX(2 * found.longest_us, SHORTEST_PAUSE_US);
        /* Preemptions that come at a steady rate can fall just after each pause, so the last one outlasts two
         * of them. */
        if (found.kills == POISON_KILLS - 1) p->pause_us = KL_MAX(p->pause_us, 2 * found.gap_us);
    }
}

void kl_poison_begin_step(kl_poison *p) {
    memset(p->suspect, 0, p->ctx->step->slot_count * sizeof *p->suspect);
    for (size_t i = 0; i < p->strikes.count; i++) {
        const kl_assignment *held = &p->strikes.at[i].held;
        for (uint32_t s = held->first; is_current(p->ctx, held) && s < held->end; s++) p->suspect[s] = true;
    }
    choose_trial(p);
}

/* A pause shows nothing unless a worker lives through it, so it counts from when an idle one joined. */
bool kl_poison_pauses(const kl_poison *p) {
    const kl_members *members = &p->ctx->members;
    if (!p->pause_us) return false;
    uint64_t now_us = p->ctx->io->now_us, since_us = now_us;
    for (size_t i = 0; i < members->workers.count; i++)
        if (!members->workers.at[i]->busy) since_us = KL_MIN(since_us, members->workers.at[i]->joined_us);
    return now_us - KL_MAX(since_us, p->last_kill_us) < p->pause_us;
}

void kl_poison_clear_slots(kl_poison *p, int64_t step, kl_attempt done) {
    for (size_t i = p->strikes.count; i--;) {
        const kl_assignment *held = &p->strikes.at[i].held;
        if (held->work == p->ctx->step->plan.work && held->step == step && held->first >= done.first &&
            held->end <= done.first + done.count)
            kl_list_remove(&p->strikes, i);
    }
    if (p->pause_us) choose_trial(p);
}

void kl_poison_on_lost_worker(kl_poison *p, const kl_member *worker) {
    const kl_io *io = p->ctx->io;
    bool killed = worker->hung_up && !worker->leaving && !worker->preempted;
    if (killed) p->last_kill_us = io->now_us;
    /* Whatever killed an idle worker may have killed the busy ones too. */
    if (killed && !worker->busy && kl_obeys(io, KL_RULE_IDLE_CONTROL))
        for (size_t i = 0; i < p->strikes.count; i++) p->strikes.at[i].killed = false;
    if (worker->assignment.end) {
        kl_strike strike = {.worker = worker->id,
                            .launch = worker->launch,
                            .joined_us = worker->joined_us,
                            .held = worker->assignment,
                            .lost_us = io->now_us,
                            .killed = killed};
        if (p->strikes.count == MOST_STRIKES) kl_list_remove(&p->strikes, 0);
        if (kl_context_need(p->ctx, kl_list_push(&p->strikes, strike))) judge(p, &strike.held);
    }
    kl_poison_begin_step(p);
}

void kl_poison_on_crash(kl_poison *p, uint64_t launch) {
    for (size_t i = p->strikes.count; i--;) {
        kl_strike *strike = &p->strikes.at[i];
        if (strike->launch != launch) continue;
        strike->crashed = true;
        judge(p, &strike->held);
        return;
    }
}

void kl_poison_on_worker_joined(kl_poison *p, uint64_t id) {
    for (size_t i = 0; i < p->strikes.count; i++)
        if (p->strikes.at[i].worker == id) p->strikes.at[i].killed = false;
    choose_trial(p);
}

void kl_poison_describe(const kl_poison *p, json_t *status) {
    const kl_context *ctx = p->ctx;
    if (ctx->control.record.poison.step)
        json_object_set_new(status, "poison", kl_poison_slot_to_json(ctx->control.record.poison));
    for (size_t i = p->strikes.count; i--;) {
        const kl_assignment *slot = &p->strikes.at[i].held;
        if (!is_alone(slot) || !is_current(ctx, slot)) continue;
        kl_path text = kl_path_of("%s%s", name_slot(&ctx->spec->job, slot).text,
                                  name_records(&ctx->spec->job, slot).text);
        json_object_set_new(status, "suspect", kl_json_text(text.text));
        return;
    }
}

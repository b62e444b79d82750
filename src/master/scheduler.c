#include "master/scheduler.h"

#include <stdlib.h>

#include "job/slot_tree.h"
#include "master/async.h"
#include "master/load_balance.h"
#include "master/task_kinds.h"

enum { START_WAIT_US = 2000000 }; /* How long after its first worker a new job waits for the rest. */

void kl_scheduler_free(kl_scheduler *s) {
    free(s->step.slots);
    free(s->step.granted.at);
    free(s->step.tuned.at);
    kl_buf_free(&s->step.digests);
}

static void clear_results(kl_scheduler *s) {
    s->covered = 0;
    s->step.tuned.count = s->step.digests.size = 0;
    s->step.is_finite = true;
    s->step.since_us = s->ctx->io->now_us;
}

bool kl_scheduler_begin(kl_scheduler *s, kl_step_plan plan) {
    kl_context *ctx = s->ctx;
    kl_step *step = &s->step;
    const kl_job *job = &ctx->spec->job;
    if (!step->slots) step->slots = calloc(KL_MAX(job->slots, job->evaluation_slots), sizeof *step->slots);
    kl_context_need(ctx, step->slots);
    step->plan = plan;
    step->per_lane = plan.work == KL_TRAIN && job->async;
    step->slot_count = kl_work_slots(job, plan.work);
    s->open = true;
    s->leased = step->leased_again = false;
    clear_results(s);
    kl_poison_begin_step(s->poison);
    for (size_t i = 0; i < ctx->members.workers.count; i++) ctx->members.workers.at[i]->failed = false;
    if (plan.work != KL_TRAIN || plan.cut_short || plan.stride == step->usual_stride) return false;
    /* A larger batch takes longer, and its leases must not seem late for that. */
    if (step->usual_stride && plan.stride > step->usual_stride)
        step->slot_us = step->slot_us * plan.stride / step->usual_stride;
    step->usual_stride = plan.stride;
    return true;
}

bool kl_scheduler_is_covered(const kl_scheduler *s) {
    return s->step.per_lane ? s->covered > 0 : s->covered == s->step.slot_count;
}

void kl_scheduler_continue_lanes(kl_scheduler *s) {
    kl_list_remove(&s->step.granted, kl_step_first_accepted(&s->step));
    clear_results(s);
}

void kl_scheduler_cancel(kl_scheduler *s) { s->step.granted.count = 0; }

uint64_t kl_scheduler_occupy(kl_scheduler *s, kl_member *worker) {
    worker->busy++;
    return ++s->last_attempt;
}

static bool grant(kl_scheduler *s, kl_member *worker, int64_t step, uint32_t first, uint32_t count,
                  uint32_t queued) {
    uint64_t now_us = s->ctx->io->now_us;
    if (!worker->busy)
        worker->assignment = (kl_assignment){.work = s->step.plan.work,
                                             .step = step,
                                             .stride = s->step.plan.stride,
                                             .first = first,
                                             .since_us = now_us};
    worker->assignment.end = first + count;
    kl_granted granted = {.attempt = {kl_scheduler_occupy(s, worker), first, count},
                          .step = step,
                          .version = s->ctx->commit->step,
                          .worker = worker,
                          .tally = worker->tally,
                          .start_us = now_us,
                          .queued = queued};
    return kl_context_need(s->ctx, kl_list_push(&s->step.granted, granted));
}

/* Sends the leases of the attempts from index `from` on. Each lists the step's earlier attempts that still
 * count, so that the servers can drop the gradients of the others. A step's first leases have none to list.
 */
static void send_leases(kl_scheduler *s, size_t from) {
    kl_context *ctx = s->ctx;
    kl_step *step = &s->step;
    kl_buf live = {0};
    for (size_t g = 0; g < from; g++) kl_write_u64(&live, step->granted.at[g].attempt.number);
    for (size_t g = from; kl_context_need(ctx, !live.failed) && g < step->granted.count; g++) {
        const kl_granted *granted = &step->granted.at[g];
        kl_lease lease = {.work = step->plan.work,
                          .step = granted->step,
                          .version = granted->version,
                          .revision = ctx->commit->revision,
                          .attempt = granted->attempt,
                          .floor = s->leased ? step->granted.at[from].attempt.number : 0,
                          .live = kl_span_of(&live),
                          .checkpointed = *ctx->checkpoint->name.text != '\0',
                          .proof = step->plan.verified ? KL_WITH_DIGEST : KL_NO_DIGEST,
                          .stride = step->plan.stride,
                          .sampled = step->plan.sampled};
        granted->worker->told_us = ctx->io->now_us;
        kl_send(ctx->io, granted->worker->conn, &(kl_message){KL_LEASE, *ctx->generation, .lease = lease},
                NULL);
    }
    kl_buf_free(&live);
    if (step->plan.work == KL_TRAIN && !ctx->log.origin_wall_us)
        ctx->log.origin_wall_us = ctx->io->wall_us - ctx->commit->train_stats.train_us;
    step->leased_again = s->leased;
    s->leased = true;
}

/* One round of leasing in exact mode. */
typedef struct {
    kl_member *workers[KL_MAX_MEMBERS]; /* Those that may get slots. */
    uint32_t worker_count;
    bool taken[KL_MAX_SLOTS];
    uint32_t open_count;
    uint32_t queued; /* The slots that the current worker has been granted so far. */
} leasing_round;

/* While a slot is on trial the others wait, so that a step whose slots all kill costs few workers. */
static void find_open_slots(const kl_scheduler *s, leasing_round *round) {
    const kl_step *step = &s->step;
    for (uint32_t slot = 0; slot < step->slot_count; slot++)
        round->taken[slot] = s->poison->pause_us && slot != s->poison->accused;
    for (size_t g = 0; g < step->granted.count; g++) {
        const kl_granted *granted = &step->granted.at[g];
        if (granted->late && granted->worker) continue;
        for (uint32_t i = 0; i < granted->attempt.count; i++) round->taken[granted->attempt.first + i] = true;
    }
    round->open_count = 0;
    for (uint32_t slot = 0; slot < step->slot_count; slot++) round->open_count += !round->taken[slot];
}

/* Takes the idle workers with the least blame, in the order of joining, so that each keeps its lanes from
 * step to step. In a step's first round the more blamed ones follow while there are slots for them, which
 * gives them a chance to clear their blame. */
static void find_idle_workers(const kl_scheduler *s, leasing_round *round) {
    kl_member *const *workers = s->ctx->members.workers.at;
    size_t count = s->ctx->members.workers.count;
    uint32_t least = UINT32_MAX;
    for (size_t i = 0; i < count; i++)
        if (kl_member_is_idle(workers[i])) least = KL_MIN(least, workers[i]->blame);
    round->worker_count = 0;
    for (size_t i = 0; i < count; i++)
        if (kl_member_is_idle(workers[i]) && workers[i]->blame == least)
            round->workers[round->worker_count++] = workers[i];
    for (size_t i = 0; !s->leased && i < count && round->worker_count < round->open_count; i++)
        if (kl_member_is_idle(workers[i]) && workers[i]->blame > least)
            round->workers[round->worker_count++] = workers[i];
}

/* A range of slots is granted as the nodes of the slot tree that make it up. */
static void grant_range(kl_scheduler *s, leasing_round *round, kl_member *worker, uint32_t first,
                        uint32_t end) {
    while (first < end) {
        uint32_t count = kl_tree_node(s->step.slot_count, first, end);
        round->queued += count;
        round->open_count -= count;
        grant(s, worker, s->step.plan.number, first, count, round->queued);
        for (; count; count--) round->taken[first++] = true;
    }
}

static void grant_single_slots(kl_scheduler *s, leasing_round *round) {
    bool all = kl_task_kinds[s->step.plan.work].is_dealt_singly && s->step.slot_count > 1;
    for (uint32_t slot = 0; slot < s->step.slot_count && round->worker_count; slot++) {
        if (round->taken[slot] || !(all || s->poison->suspect[slot])) continue;
        round->queued = 0;
        grant_range(s, round, round->workers[--round->worker_count], slot, slot + 1);
    }
}

static void grant_shares(kl_scheduler *s, leasing_round *round) {
    uint32_t slot = 0, shares[KL_MAX_SLOTS];
    uint32_t count = kl_load_balance(round->workers, round->worker_count, round->open_count,
                                     s->step.plan.work == KL_TRAIN, s->ctx->io->now_us, shares);
    for (uint32_t w = 0; w < count; w++) {
        for (round->queued = 0; round->queued < shares[w];) {
            while (round->taken[slot]) slot++;
            uint32_t end = slot;
            while (end < s->step.slot_count && !round->taken[end] && end - slot < shares[w] - round->queued)
                end++;
            grant_range(s, round, round->workers[w], slot, end);
        }
    }
}

static void lease_slots(kl_scheduler *s) {
    leasing_round round;
    size_t from = s->step.granted.count;
    find_open_slots(s, &round);
    find_idle_workers(s, &round);
    grant_single_slots(s, &round);
    grant_shares(s, &round);
    s->open = round.open_count || s->poison->pause_us;
    if (from < s->step.granted.count && !s->ctx->failure.code) send_leases(s, from);
}

static bool lease_a_lane(kl_scheduler *s, size_t worker) {
    const kl_context *ctx = s->ctx;
    int lane = kl_async_choose_lane(ctx, worker);
    if (lane < 0 || !grant(s, ctx->members.workers.at[worker], (int64_t)ctx->commit->cursors.at[lane] + 1,
                           (uint32_t)lane, 1, 1))
        return false;
    send_leases(s, s->step.granted.count - 1);
    return true;
}

/* In async mode a late attempt is withdrawn, but only when it keeps another worker idle. The usual time then
 * doubles, in case all slots have become slower. */
static bool withdraw_late_lane(kl_scheduler *s) {
    kl_step *step = &s->step;
    if (!step->granted.count || !step->granted.at[0].late) return false;
    step->slot_us = step->slot_us ? 2 * step->slot_us : s->ctx->io->now_us - step->granted.at[0].start_us;
    kl_list_remove(&step->granted, 0);
    return true;
}

/* This goes round the workers twice, and serves those that have failed only the second time. It starts at
 * another worker on each call, so that all take turns when the bound on staleness allows only a few leases.
 */
static void lease_lanes(kl_scheduler *s) {
    size_t count = s->ctx->members.workers.count, start = (size_t)s->last_attempt;
    for (size_t turn = 0; count && turn < 2 * count; turn++) {
        size_t index = (start + turn) % count;
        const kl_member *worker = s->ctx->members.workers.at[index];
        if (!kl_member_is_idle(worker) || worker->failed != (turn >= count)) continue;
        if (!lease_a_lane(s, index) && !(withdraw_late_lane(s) && lease_a_lane(s, index))) return;
    }
}

/* A step that workers have begun to run is finished in any case, since only then can they take a snapshot. */
static bool waits_for_workers(kl_scheduler *s) {
    const kl_context *ctx = s->ctx;
    s->started |= ctx->members.workers.count >= ctx->control.record.workers || ctx->control.took_over ||
                  (s->first_worker_us && ctx->io->now_us - s->first_worker_us > START_WAIT_US);
    uint32_t needed = kl_members_workers_needed(&ctx->members);
    for (size_t i = 0; ctx->spec->job.worker_updates && i < ctx->members.workers.count; i++)
        if (ctx->members.workers.at[i]->updater.state == KL_UPDATER_WANTS_SLOTS) return false;
    return s->step.plan.work == KL_TRAIN &&
           (!s->started || (needed && kl_members_count_workers(&ctx->members) < needed));
}

void kl_scheduler_lease(kl_scheduler *s) {
    if (s->open && !waits_for_workers(s) && !kl_poison_pauses(s->poison))
        (s->step.per_lane ? lease_lanes : lease_slots)(s);
}

/* A slot on trial is not late before its pause has passed, as it would only take a second worker with it. */
void kl_scheduler_find_stragglers(kl_scheduler *s) {
    uint32_t late = 0;
    for (size_t g = 0; g < s->step.granted.count; g++) {
        kl_granted *granted = &s->step.granted.at[g];
        if (!granted->worker) continue;
        late += granted->late;
        uint64_t age_us = s->ctx->io->now_us - granted->start_us;
        if (granted->late || age_us < s->poison->pause_us ||
            !kl_stragglers_is_late(s->stragglers, granted, late))
            continue;
        granted->late = s->open = true;
    }
}

bool kl_scheduler_on_answer(kl_member *worker) {
    if (!worker->busy) return false;
    if (!--worker->busy) worker->assignment = (kl_assignment){0};
    return true;
}

kl_granted *kl_scheduler_find(kl_scheduler *s, const kl_member *worker, kl_generation generation,
                              uint64_t number) {
    size_t low = 0, high = generation == *s->ctx->generation ? s->step.granted.count : 0;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        kl_granted *granted = &s->step.granted.at[middle];
        if (granted->attempt.number == number) return granted->worker == worker ? granted : NULL;
        if (granted->attempt.number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

static void withdraw(kl_scheduler *s, size_t index) {
    kl_list_remove(&s->step.granted, index);
    s->open = true;
}

/* In exact mode only the worker of slot 0 may tune the optimizers, so that the result does not depend on who
 * answers last. */
static bool read_results(kl_step *step, const kl_spec *spec, kl_attempt attempt, const kl_message *done) {
    kl_reader in = kl_reader_of(done->done.slots);
    for (uint32_t slot = attempt.first; slot < attempt.first + attempt.count; slot++) {
        step->slots[slot].loss = kl_read_f64(&in);
        step->slots[slot].squares = kl_read_f64(&in);
        step->slots[slot].weight = kl_read_f64(&in);
        step->slots[slot].records = kl_read_u32(&in);
        kl_metrics_codec(&(kl_codec){.in = &in}, &step->slots[slot].metrics);
    }
    bool is_snapshot =
        spec->job.worker_updates && (step->plan.work == KL_INITIALISE || step->plan.work == KL_SNAPSHOT);
    if (in.failed || in.left ||
        done->done.digests.size != is_snapshot * spec->tensors.count * sizeof(uint64_t) ||
        !kl_buf_assign(&step->digests, done->done.digests))
        return false;
    if ((attempt.first && !spec->job.async) || !done->done.optimizers.size) return true;
    in = kl_reader_of(done->done.optimizers);
    kl_optimizers_codec(&(kl_codec){.in = &in}, &step->tuned);
    bool valid = !in.failed && step->tuned.count == spec->groups.count;
    for (uint32_t g = 0; valid && g < step->tuned.count; g++)
        valid = kl_spec_suits_group(spec, g, &step->tuned.at[g]);
    if (!valid) step->tuned.count = 0;
    return valid;
}

static void note_duration(kl_step *step, const kl_granted *granted, uint64_t now_us) {
    kl_lateness lateness = kl_task_kinds[step->plan.work].lateness;
    if (lateness == KL_LATE_BY_PACE) {
        uint64_t took_us = (now_us - granted->start_us) / granted->queued + 1;
        step->slot_us = step->slot_us ? (7 * step->slot_us + took_us) / 8 : took_us;
    } else if (lateness == KL_LATE_BY_IDLENESS) {
        step->evaluation_us = KL_MAX(step->evaluation_us, now_us - granted->start_us + 1);
    }
}

bool kl_scheduler_accept(kl_scheduler *s, kl_granted *granted, const kl_message *done) {
    kl_step *step = &s->step;
    kl_attempt won = granted->attempt;
    if (!read_results(step, s->ctx->spec, won, done)) return false;
    step->is_finite &= done->done.is_finite;
    step->squares = done->done.squares;
    note_duration(step, granted, s->ctx->io->now_us);
    kl_poison_clear_slots(s->poison, granted->step, won);
    granted->worker->blame = 0;
    granted->worker->failed = false;
    granted->worker = NULL;
    step->plan.number = granted->step;
    s->covered += won.count;
    /* Withdrawing the live attempts that overlap it is what keeps invariant 3. */
    for (size_t g = step->leased_again ? step->granted.count : 0; g--;) {
        const kl_granted *other = &step->granted.at[g];
        if (other->worker && other->attempt.first < won.first + won.count &&
            won.first < other->attempt.first + other->attempt.count)
            withdraw(s, g);
    }
    return true;
}

kl_member *kl_scheduler_on_failed(kl_scheduler *s, kl_member *worker, const kl_message *failed) {
    const kl_members *members = &s->ctx->members;
    const kl_granted *granted = kl_scheduler_find(s, worker, failed->generation, failed->failed.attempt);
    if (!granted) return NULL;
    withdraw(s, (size_t)(granted - s->step.granted.at));
    kl_member *server = kl_members_find(members, failed->failed.blamed);
    if (!server || server->position < 0) return NULL;
    worker->blame++;
    worker->failed = true;
    /* A worker that is stuck will never try the server, so it is not waited for. */
    for (size_t i = 0; i < members->workers.count; i++)
        if (!members->workers.at[i]->failed && !members->workers.at[i]->assignment.reported_stuck)
            return NULL;
    return server;
}

void kl_scheduler_on_worker_joined(kl_scheduler *s, const kl_member *worker) {
    if (!s->first_worker_us) s->first_worker_us = s->ctx->io->now_us;
    kl_poison_on_worker_joined(s->poison, worker->id);
}

void kl_scheduler_on_lost_worker(kl_scheduler *s, const kl_member *worker) {
    kl_poison_on_lost_worker(s->poison, worker);
    for (size_t g = s->step.granted.count; g--;)
        if (s->step.granted.at[g].worker == worker) withdraw(s, g);
}

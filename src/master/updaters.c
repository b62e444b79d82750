#include "master/updaters.h"

#include <string.h>

#include "monitor/stall_diagnosis.h"
#include "proto/rule_switches.h"

enum {
    /* A worker that falls behind costs a snapshot, so it is waited for much longer than a late lease is: this
     * part of the timeout, plus LATE_TIMES as long as the first worker took. */
    LATE_IN_TIMEOUT = 6,
    LATE_TIMES = 4,
    RECONNECT_US = 200000, /* The last worker with the state may only have lost its connection. */
    IDLE_TIMEOUTS = 20,    /* A worker hangs if it keeps others waiting so long, and uses no CPU. */
    COMPUTING_TIMEOUTS = 1200,
    COMPARED_STEPS = 3, /* After a worker has loaded a snapshot, digests are compared for so many steps. */
    MOST_DISAGREEMENTS = 3,
    MOST_DOUBLINGS = 6,
    FORGIVEN_TIMEOUTS = 100, /* A worker that has kept up this long starts with a clean record. */
};

#define FOR_WORKERS(u, worker)                                                                               \
    for (kl_member **each = (u)->ctx->members.workers.at, *(worker);                                         \
         each != (u)->ctx->members.workers.at + (u)->ctx->members.workers.count && ((worker) = *each);       \
         each++)

void kl_updaters_free(kl_updaters *u) { kl_buf_free(&u->values); }

static bool is_in_use(const kl_updaters *u) { return u->ctx->spec && u->ctx->spec->job.worker_updates; }

static bool is_ready(const kl_member *worker) { return worker->updater.state >= KL_UPDATER_BETWEEN_STEPS; }
static bool has_state(const kl_member *worker) {
    return worker->updater.state == KL_UPDATER_UPDATING || worker->updater.state >= KL_UPDATER_ASKING;
}
static bool is_empty(const kl_member *worker) {
    return worker->updater.state == KL_UPDATER_EMPTY && !worker->leaving;
}
static bool is_asking(const kl_member *worker) { return worker->updater.state == KL_UPDATER_ASKING; }
static bool is_loading(const kl_member *worker) { return worker->updater.state == KL_UPDATER_LOADING; }
static bool is_behind(const kl_member *worker) {
    return worker->updater.state == KL_UPDATER_UPDATING || is_loading(worker) || is_asking(worker);
}
static bool is_in_step(const kl_member *worker) { return worker->updater.state == KL_UPDATER_WANTS_SLOTS; }
static bool is_ready_and_stays(const kl_member *worker) { return is_ready(worker) && !worker->leaving; }

static kl_member *find(const kl_updaters *u, bool (*test)(const kl_member *)) {
    FOR_WORKERS (u, worker)
        if (test(worker)) return worker;
    return NULL;
}

static void set_state(const kl_updaters *u, kl_member *worker, kl_updater_state state) {
    worker->updater.state = state;
    worker->updater.since_us = u->ctx->io->now_us;
}

/* ---- The log ---- */

static void tell(const kl_updaters *u, const kl_member *worker) {
    const kl_context *ctx = u->ctx;
    kl_message progress = {KL_PROGRESS, *ctx->generation,
                           .progress = {.commit = kl_span_of(ctx->commit_bytes),
                                        .values = kl_span_of(&u->values),
                                        .runs_call = worker->id == u->runner,
                                        .wants_digests = u->wants_digests,
                                        .checkpointed = *ctx->checkpoint->name.text != '\0'}};
    kl_send(ctx->io, worker->conn, &progress, NULL);
}

/* Workers that had reached the end of the log have more to take, or must say again where they are. */
static void tell_all(kl_updaters *u) {
    u->since_us = u->ctx->io->now_us;
    u->first_ready_us = 0;
    FOR_WORKERS (u, worker) {
        if (has_state(worker)) set_state(u, worker, KL_UPDATER_UPDATING);
        tell(u, worker);
    }
}

/* A worker that keeps falling behind must not have the job take a snapshot at every step. */
static void leave_behind(const kl_updaters *u, kl_member *worker) {
    uint64_t now_us = u->ctx->io->now_us, timeout_us = kl_context_timeout_us(u->ctx);
    kl_member_updater *updater = &worker->updater;
    if (now_us > updater->retry_us + FORGIVEN_TIMEOUTS * timeout_us) updater->falls = 0;
    updater->retry_us = now_us + timeout_us / LATE_IN_TIMEOUT * ((1U << updater->falls) - 1);
    updater->falls = KL_MIN(updater->falls + 1, MOST_DOUBLINGS);
    set_state(u, worker, KL_UPDATER_ABSENT);
}

void kl_updaters_announce(kl_updaters *u) {
    if (!is_in_use(u)) return;
    const kl_context *ctx = u->ctx;
    uint64_t hash = kl_commit_hash(kl_span_of(ctx->commit_bytes));
    bool follows = ctx->commit->parent_hash == u->commit_hash && hash != u->commit_hash;
    bool is_snapshot = kl_commit_is_snapshot(ctx->commit);
    bool was_taken = follows && ctx->step->plan.work == KL_SNAPSHOT;
    if (was_taken) u->snapshot_us = ctx->io->now_us - ctx->step->since_us;
    u->others_go_on = was_taken && kl_obeys(ctx->io, KL_RULE_GO_ON);
    FOR_WORKERS (u, worker) {
        if (follows && ctx->commit->step && is_behind(worker))
            leave_behind(u, worker);
        else if (is_snapshot && worker->updater.state == KL_UPDATER_EMPTY)
            set_state(u, worker, KL_UPDATER_LOADING);
    }
    if (hash != u->commit_hash) u->values.size = u->runner = 0;
    u->commit_hash = hash;
    u->present_us = ctx->io->now_us;
    u->wants_digests = u->disagree = u->stops = false;
    tell_all(u);
}

void kl_updaters_greet(kl_updaters *u, kl_member *worker) {
    if (is_in_use(u)) tell(u, worker);
}

static void choose_runner(kl_updaters *u) {
    const kl_member *runner = kl_members_find(&u->ctx->members, u->runner);
    if (runner && has_state(runner) && !is_ready(runner)) return;
    kl_member *next = find(u, is_asking);
    u->runner = next ? next->id : KL_NOBODY;
    if (!next) return;
    set_state(u, next, KL_UPDATER_ASKING);
    tell(u, next);
}

/* The first value to arrive counts for all. It may be from the runner, or one that the worker had from an
 * earlier master. */
static void take_values(kl_updaters *u, kl_span values) {
    size_t had = u->values.size;
    if (values.size <= had || (had && memcmp(values.data, u->values.data, had) != 0)) return;
    u->runner = KL_NOBODY;
    if (kl_context_need(u->ctx, kl_buf_assign(&u->values, values))) tell_all(u);
}

/* ---- Copies that differ ---- */

/* It is not known which copy is right, nor for how long a wrong one has been computing gradients. So all go
 * back to the last checkpoint, where they agreed. */
static void disagree(kl_updaters *u, const char *what) {
    kl_context *ctx = u->ctx;
    if (u->disagree) return;
    u->disagree = true;
    if (++u->disagreements < MOST_DISAGREEMENTS)
        kl_run_log_event(&ctx->log, KL_ALOUD, "diverged",
                         "after step %lld the workers differ in %s, so all go back to the last checkpoint",
                         (long long)ctx->commit->step, what);
    else
        kl_context_fail(
            ctx, KL_EFAILED,
            "the workers keep differing in %s, last after step %lld. All that the update reads or "
            "changes must be in the model, its optimizers or state=, and it must not depend on the "
            "time, on a worker's own slots, on what job.once changes, or on the kind of CPU",
            what, (long long)ctx->commit->step);
}

static bool wants_pass(const kl_updaters *u, const kl_member *worker) {
    return is_in_step(worker) && worker->updater.step == u->ctx->commit->step;
}

static void compare(kl_updaters *u, const kl_member *a, const kl_member *b) {
    const kl_buf *left = &a->updater.digests, *right = &b->updater.digests;
    for (size_t at = 0; left->size == right->size && at < left->size; at += sizeof(uint64_t)) {
        if (!memcmp(left->data + at, right->data + at, sizeof(uint64_t))) continue;
        disagree(u, kl_path_of("'%s'", u->ctx->spec->tensors.at[at / sizeof(uint64_t)].declared.name).text);
        return;
    }
    if (wants_pass(u, a) != wants_pass(u, b)) disagree(u, "how often they go over the batch");
    if (a->updater.state == b->updater.state && a->updater.stops != b->updater.stops &&
        !u->ctx->commit->stopped)
        disagree(u, "whether to stop");
}

/* ---- Reports ---- */

static kl_updater_state state_of(const kl_updaters *u, const kl_position *position) {
    if (position->wait == KL_WAITS_FOR_STATE)
        return kl_commit_is_snapshot(u->ctx->commit) ? KL_UPDATER_LOADING : KL_UPDATER_EMPTY;
    if (position->commit_hash != u->commit_hash || position->taken_bytes != u->values.size)
        return KL_UPDATER_UPDATING;
    switch (position->wait) {
    case KL_WAITS_FOR_VALUE: return KL_UPDATER_ASKING;
    case KL_WAITS_FOR_SLOTS: return KL_UPDATER_WANTS_SLOTS;
    case KL_WAITS_BETWEEN_STEPS:
        return u->wants_digests && !position->digests.size ? KL_UPDATER_UPDATING : KL_UPDATER_BETWEEN_STEPS;
    default: return KL_UPDATER_UPDATING;
    }
}

static kl_member *blamed_by_all(const kl_updaters *u, uint64_t blamed) {
    kl_member *server = blamed ? kl_members_find(&u->ctx->members, blamed) : NULL;
    FOR_WORKERS (u, worker)
        if (!worker->updater.blames && worker->updater.state != KL_UPDATER_ABSENT &&
            worker->updater.state != KL_UPDATER_EMPTY)
            return NULL;
    return server && server->position >= 0 ? server : NULL;
}

kl_member *kl_updaters_on_position(kl_updaters *u, kl_member *worker, const kl_position *position) {
    if (!is_in_use(u)) return NULL;
    kl_context *ctx = u->ctx;
    kl_member_updater *updater = &worker->updater;
    if (position->commit_hash == u->commit_hash) take_values(u, position->values);
    if (position->has_strayed) disagree(u, "their calls of job.once, or how often they go over the batch");
    kl_updater_state state = state_of(u, position);
    if (state != updater->state) set_state(u, worker, state);
    updater->step = position->step;
    updater->stops = position->stops;
    if (position->blamed || state != KL_UPDATER_LOADING) updater->blames = position->blamed;
    bool has_digests = position->digests.size == ctx->spec->tensors.count * sizeof(uint64_t);
    updater->digests.size = 0;
    if (has_digests) kl_context_need(ctx, kl_buf_assign(&updater->digests, position->digests));
    if (state == KL_UPDATER_LOADING) u->compares_until = ctx->commit->step + COMPARED_STEPS;
    if (is_ready(worker) && !u->first_ready_us) u->first_ready_us = ctx->io->now_us;
    u->has_seen_state |= is_ready(worker);
    choose_runner(u);
    return blamed_by_all(u, position->blamed);
}

/* The script's code may rightly take long, so a worker is passed by only on good evidence, and only if
 * another could go on in its place. Each further try at the same step gets twice as long. */
static void pass_by_if_hung(kl_updaters *u, kl_member *worker) {
    kl_context *ctx = u->ctx;
    kl_member_updater *updater = &worker->updater;
    uint64_t now_us = ctx->io->now_us;
    if (worker->usage.cores >= KL_IDLE_CORES) worker->computed_us = now_us;
    bool is_working = is_asking(worker)  ? worker->id == u->runner
                      : is_ready(worker) ? worker->busy
                                         : has_state(worker);
    if (ctx->commit->step > u->hang_step) u->hangs = 0;
    uint64_t unit_us = kl_context_timeout_us(ctx) << KL_MIN(u->hangs, 2 * MOST_DOUBLINGS),
             age_us =
                 now_us - KL_MAX(updater->since_us, KL_MAX(worker->joined_us, worker->assignment.since_us));
    if (!is_working || (KL_MIN(age_us, now_us - worker->computed_us) < IDLE_TIMEOUTS * unit_us &&
                        age_us < COMPUTING_TIMEOUTS * unit_us))
        return;
    bool has_stand_in = find(u, is_empty);
    FOR_WORKERS (u, other) has_stand_in |= other != worker && is_asking(other);
    if (!has_stand_in) return;
    u->hangs++;
    u->hang_step = KL_MAX(u->hang_step, ctx->commit->step);
    set_state(u, worker, KL_UPDATER_ABSENT);
    kl_run_log_event(&ctx->log, KL_ALOUD, "stuck",
                     "%s has kept the others waiting for %.0f s, and is passed by",
                     kl_members_name(&ctx->members, worker).text, (double)age_us / 1e6);
}

void kl_updaters_watch(kl_updaters *u) {
    if (!is_in_use(u)) return;
    if (kl_obeys(u->ctx->io, KL_RULE_PASS_BY))
        FOR_WORKERS (u, worker) pass_by_if_hung(u, worker);
    if (find(u, has_state)) u->present_us = u->ctx->io->now_us;
    choose_runner(u);
}

/* ---- What comes next ---- */

static kl_updaters_need without_ready_worker(const kl_updaters *u) {
    const kl_context *ctx = u->ctx;
    uint64_t patience_us = u->has_seen_state ? RECONNECT_US : kl_context_timeout_us(ctx);
    if (find(u, has_state) || kl_commit_is_snapshot(ctx->commit) ||
        ctx->io->now_us - u->present_us < patience_us)
        return KL_UPDATERS_AWAITED;
    return find(u, is_empty) && kl_obeys(ctx->io, KL_RULE_LOST_STATE) ? KL_UPDATERS_LOST : KL_UPDATERS_GONE;
}

static bool is_awaited(const kl_updaters *u, const kl_member *worker) {
    const kl_context *ctx = u->ctx;
    uint64_t first_us = u->first_ready_us ? u->first_ready_us - u->since_us : 0;
    uint64_t patience_us = kl_context_timeout_us(ctx) / LATE_IN_TIMEOUT + LATE_TIMES * first_us;
    if (is_loading(worker))
        patience_us = (patience_us + LATE_TIMES * u->snapshot_us) << worker->updater.falls;
    uint64_t since_us = KL_MAX(u->first_ready_us, KL_MAX(worker->updater.since_us, worker->joined_us));
    return is_behind(worker) && ctx->io->now_us - since_us < patience_us;
}

/* A step can be computed without a worker that is loading, so only its commit waits for that one. */
static bool holds_leases(const kl_updaters *u, bool for_checkpoint) {
    bool goes_on = u->others_go_on && !for_checkpoint;
    FOR_WORKERS (u, worker)
        if (is_awaited(u, worker) && !(goes_on && is_loading(worker))) return true;
    return false;
}

bool kl_updaters_hold_commit(const kl_updaters *u) {
    if (!is_in_use(u) || u->ctx->step->plan.work != KL_TRAIN || !kl_obeys(u->ctx->io, KL_RULE_HOLD_COMMIT))
        return false;
    FOR_WORKERS (u, worker)
        if (is_loading(worker) && is_awaited(u, worker)) return true;
    return false;
}

static bool wants_snapshot(const kl_updaters *u, bool for_checkpoint) {
    if (kl_commit_is_snapshot(u->ctx->commit)) return false;
    FOR_WORKERS (u, worker) {
        if (is_empty(worker) && u->ctx->io->now_us >= worker->updater.retry_us) return true;
        if (worker->leaving && kl_updaters_need_worker(u, worker)) return true;
    }
    return for_checkpoint || u->stops;
}

/* Returns whether the workers have yet to answer. */
static bool ask_for_digests(kl_updaters *u, bool before_snapshot) {
    uint32_t copies = 0;
    FOR_WORKERS (u, worker) copies += is_ready(worker);
    bool is_due = before_snapshot ||
                  (u->ctx->commit->step <= u->compares_until && !kl_commit_is_snapshot(u->ctx->commit));
    if (u->wants_digests || copies < 2 || !is_due || !kl_obeys(u->ctx->io, KL_RULE_DIGESTS)) return false;
    u->wants_digests = true;
    tell_all(u);
    return true;
}

kl_updaters_need kl_updaters_gather(kl_updaters *u, bool for_checkpoint) {
    const kl_member *first = find(u, is_ready);
    if (u->disagree) return KL_UPDATERS_LOST;
    if (!first) return without_ready_worker(u);
    if (holds_leases(u, for_checkpoint)) return KL_UPDATERS_AWAITED;
    FOR_WORKERS (u, worker)
        if (is_ready(worker)) compare(u, first, worker);
    if (u->disagree) return KL_UPDATERS_LOST;
    if (find(u, is_in_step)) return wants_pass(u, first) ? KL_UPDATERS_WANT_PASS : KL_UPDATERS_IN_NEXT_STEP;
    u->stops = first->updater.stops;
    bool snapshots = wants_snapshot(u, for_checkpoint);
    if (ask_for_digests(u, snapshots)) return KL_UPDATERS_AWAITED;
    return snapshots ? KL_UPDATERS_WANT_SNAPSHOT : KL_UPDATERS_BETWEEN_STEPS;
}

/* A step that has not been leased yet, as in a paused job, gives way to a snapshot or to a worker that loads
 * one. */
static bool must_give_way(const kl_updaters *u, bool for_checkpoint) {
    if (u->ctx->step->plan.work != KL_TRAIN || u->ctx->step->granted.count || find(u, is_in_step))
        return false;
    return holds_leases(u, for_checkpoint) || wants_snapshot(u, for_checkpoint);
}

bool kl_updaters_choose_workers(kl_updaters *u, bool for_checkpoint) {
    if (!is_in_use(u)) return true;
    kl_work work = u->ctx->step->plan.work;
    bool any = work == KL_INITIALISE, others_stay = find(u, is_ready_and_stays);
    FOR_WORKERS (u, worker) {
        bool suits = work == KL_TRAIN ? is_ready(worker) : worker->updater.state == KL_UPDATER_BETWEEN_STEPS;
        worker->is_unready = !suits && work != KL_INITIALISE;
        worker->is_kept = worker->leaving && !others_stay && kl_updaters_need_worker(u, worker);
        any |= suits;
    }
    return any && !u->disagree && !must_give_way(u, for_checkpoint);
}

bool kl_updaters_need_worker(const kl_updaters *u, const kl_member *worker) {
    return is_in_use(u) && has_state(worker) && u->ctx->commit->step > 0 &&
           !kl_commit_is_snapshot(u->ctx->commit) && !find(u, is_ready_and_stays) &&
           kl_obeys(u->ctx->io, KL_RULE_LAST_COPY);
}

const kl_member *kl_updaters_awaited(const kl_updaters *u) {
    const kl_member *runner = kl_members_find(&u->ctx->members, u->runner);
    return runner ? runner : find(u, is_behind);
}

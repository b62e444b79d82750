#include "sim/invariants.h"

#include <string.h>

#include "master/view.h"
#include "proto/rule_switches.h"

static bool rests_in_a_waiting_phase(const kl_master_view *v) {
    return v->phase != KL_BETWEEN_STEPS && v->phase != KL_COMMITTING;
}

static bool members_are_distinct(const kl_master_view *v) {
    for (size_t i = 0; i < kl_members_count(&v->ctx->members); i++) {
        const kl_member *member = kl_members_at(&v->ctx->members, i);
        if (kl_members_find(&v->ctx->members, member->id) != member || member->conn->tag != member)
            return false;
    }
    return true;
}

static bool overlap(kl_attempt a, kl_attempt b) {
    return a.first < b.first + b.count && b.first < a.first + a.count;
}

static bool accepted_attempts_stand_alone(const kl_master_view *v) {
    const kl_granted *granted = v->ctx->step->granted.at;
    for (size_t a = 0; a < v->ctx->step->granted.count; a++) {
        for (size_t b = 0; b < a; b++) {
            if (granted[b].attempt.number >= granted[a].attempt.number) return false;
            if ((!granted[a].worker || !granted[b].worker) && overlap(granted[a].attempt, granted[b].attempt))
                return false;
        }
    }
    return true;
}

/* This compares pointers only, since a worker that is no member has been freed. */
static bool is_worker(const kl_members *members, const kl_member *worker) {
    for (size_t i = 0; i < members->workers.count; i++)
        if (members->workers.at[i] == worker) return true;
    return false;
}

static bool live_attempts_have_workers(const kl_master_view *v) {
    for (size_t g = 0; g < v->ctx->step->granted.count; g++) {
        const kl_member *worker = v->ctx->step->granted.at[g].worker;
        if (worker && (v->phase != KL_LEASING || !is_worker(&v->ctx->members, worker) || !worker->busy))
            return false;
    }
    return true;
}

static bool no_member_is_faulty(const kl_master_view *v) {
    const kl_control *record = &v->ctx->control.record;
    for (uint32_t i = 0; i < record->faulty_count; i++)
        if (kl_members_find(&v->ctx->members, record->faulty[i].id)) return false;
    return true;
}

static bool generation_is_sound(const kl_master_view *v, const sim_master_history *history) {
    const kl_recovery *recovery = v->recovery;
    return kl_generation_term(recovery->generation) == v->ctx->config.self.term &&
           recovery->generation >= history->generation &&
           kl_phase_is_recovering(v->phase) == (recovery->settled != recovery->generation);
}

static bool map_is_held(const kl_master_view *v) {
    const kl_map *map = v->ctx->map;
    if (v->phase < KL_INSTALLING || v->phase >= KL_EXPORTING) return true;
    for (size_t p = 0; p < map->holders.count; p++)
        if (!map->holders.at[p]) return false;
    for (uint32_t s = 0; s < map->server_count; s++) {
        const kl_member *server = kl_members_find(&v->ctx->members, map->servers[s].id);
        if (!server || server->position != (int)s) return false;
    }
    return map->holders.count == v->ctx->spec->partitions.count;
}

static bool saving_is_alone(const kl_master_view *v) {
    return !*v->checkpointer->building.name.text ||
           (!kl_phase_is_recovering(v->phase) && !v->rebalancer->stage);
}

static bool equal_bytes(const kl_buf *a, const kl_buf *b) {
    return a->size == b->size && (!a->size || !memcmp(a->data, b->data, a->size));
}

static bool exports_the_last_commit(const kl_master_view *v) {
    return v->phase != KL_EXPORTING ||
           (kl_context_is_trained(v->ctx) && equal_bytes(&v->ctx->checkpoint->commit, v->ctx->commit_bytes));
}

static bool no_record_is_skipped(const kl_master_view *v) {
    return v->phase != KL_LEASING || v->ctx->step->plan.work != KL_TRAIN || v->ctx->step->plan.amends ||
           !kl_epoch_records_are_due(v->epochs);
}

static bool no_verdict_is_skipped(const kl_master_view *v) {
    bool goes_on =
        v->phase == KL_EXPORTING ||
        (v->phase == KL_LEASING && v->ctx->step->plan.work == KL_TRAIN && !v->ctx->step->plan.amends);
    return !goes_on || !kl_early_stopping_is_due(v->early_stopping) || !kl_obeys(v->ctx->io, KL_RULE_VERDICT);
}

/* The master that commits a new best must itself have written or restored that checkpoint. */
static bool best_is_saved(const kl_master_view *v) {
    const kl_commit *commit = v->ctx->commit;
    const kl_validation *validation = &commit->validation;
    if (!validation->best_step || !kl_obeys(v->ctx->io, KL_RULE_SAVE_BEST)) return true;
    bool is_new = validation->best_step == commit->step && commit->generation == v->recovery->generation;
    return kl_checkpoint_term(validation->best_checkpoint) &&
           kl_checkpoint_step(validation->best_checkpoint) == validation->best_step &&
           (!is_new || v->ctx->checkpoint->step == commit->step);
}

static bool lanes_are_fresh(const kl_master_view *v) {
    const kl_context *ctx = v->ctx;
    const kl_granted *granted = ctx->step->granted.at;
    for (size_t a = 0; ctx->step->per_lane && a < ctx->step->granted.count; a++) {
        if (ctx->commit->step - granted[a].version > ctx->spec->job.staleness &&
            kl_obeys(ctx->io, KL_RULE_STALENESS))
            return false;
        for (size_t b = 0; b < a; b++)
            if (overlap(granted[a].attempt, granted[b].attempt)) return false;
    }
    return true;
}

static bool voters_are_distinct(const kl_master_view *v) {
    for (size_t c = 0; c < v->verifier->checks.count; c++) {
        const kl_check *check = &v->verifier->checks.at[c];
        for (uint32_t a = 0; a < check->vote_count; a++)
            for (uint32_t b = 0; b < a; b++)
                if (check->votes[a].worker == check->votes[b].worker) return false;
    }
    return true;
}

static bool commit_is_sound(const kl_master_view *v, const sim_master_history *history) {
    const kl_commit *commit = v->ctx->commit;
    if (history->step_generation == v->recovery->generation && commit->step < history->step) return false;
    kl_buf bytes = {0};
    if (commit->step != KL_NO_VERSION) kl_commit_write(&bytes, commit);
    bool equal = equal_bytes(&bytes, v->ctx->commit_bytes);
    kl_buf_free(&bytes);
    return equal;
}

static bool saves_only_snapshots(const kl_master_view *v) {
    const kl_manifest *building = &v->checkpointer->building;
    if (!*building->name.text || !v->ctx->spec->job.worker_updates || !kl_obeys(v->ctx->io, KL_RULE_SNAPSHOT))
        return true;
    kl_commit commit = {0};
    bool is_snapshot =
        kl_commit_read(kl_span_of(&building->commit), &commit) && kl_commit_is_snapshot(&commit);
    kl_commit_free(&commit);
    return is_snapshot;
}

static bool new_leases_are_with_current_workers(const kl_master_view *v) {
    const kl_step *step = v->ctx->step;
    for (size_t g = 0; g < step->granted.count && v->ctx->spec->job.worker_updates; g++) {
        const kl_member *worker = step->granted.at[g].worker;
        bool is_new = worker && step->granted.at[g].start_us > worker->updater.since_us;
        if (is_new && step->plan.work != KL_INITIALISE && worker->updater.state < KL_UPDATER_BETWEEN_STEPS)
            return false;
    }
    return true;
}

int sim_broken_invariant(const kl_master *master, sim_master_history *history) {
    kl_master_view v = kl_master_inspect(master);
    if (v.phase == KL_OVER) return 0;
    const bool holds[] = {
        [1] = rests_in_a_waiting_phase(&v),
        [2] = members_are_distinct(&v),
        [3] = accepted_attempts_stand_alone(&v),
        [4] = live_attempts_have_workers(&v),
        [5] = no_member_is_faulty(&v),
        [6] = generation_is_sound(&v, history),
        [7] = map_is_held(&v),
        [8] = saving_is_alone(&v),
        [9] = exports_the_last_commit(&v),
        [10] = no_record_is_skipped(&v),
        [11] = lanes_are_fresh(&v),
        [12] = voters_are_distinct(&v),
        [13] = commit_is_sound(&v, history),
        [14] = no_verdict_is_skipped(&v),
        [15] = best_is_saved(&v),
        [16] = saves_only_snapshots(&v),
        [17] = new_leases_are_with_current_workers(&v),
    };
    *history = (sim_master_history){v.recovery->generation, v.recovery->settled, v.ctx->commit->step};
    for (int number = 1; number < (int)KL_COUNT(holds); number++)
        if (!holds[number]) return number;
    return 0;
}

#include "master/committer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "job/slot_weight.h"

enum {
    MOST_SKIPPED_IN_ROW = 5,
    MOST_SKIPPED_BY_SCALERS = 32, /* A script's loss scaler may halve its scale many times before it fits. */
    RECENT_STEPS = 50,            /* The recent loss is a moving average over about so many. */
    MOST_UNKEPT_LOSSES = 8192, /* Older ones are dropped, so that commits stay small while the disk hangs. */
};

void kl_committer_free(kl_committer *c) {
    kl_commit_free(&c->commit);
    kl_buf_free(&c->bytes);
    free(c->squares);
}

bool kl_committer_restore(kl_committer *c, kl_span chain) {
    const kl_spec *spec = c->ctx->spec;
    kl_span last = kl_chain_last(chain);
    if (!c->squares) c->squares = calloc(spec->partitions.count, sizeof *c->squares);
    bool fits = c->squares && kl_buf_assign(&c->bytes, last) && kl_commit_read(last, &c->commit);
    while (fits && spec->job.async && c->commit.cursors.count < spec->job.slots)
        fits = kl_list_push(&c->commit.cursors, 0);
    return kl_context_need(c->ctx, fits);
}

static int by_first_slot(const void *a, const void *b) {
    return KL_COMPARE(((const kl_attempt *)a)->first, ((const kl_attempt *)b)->first);
}

static bool list_accepted(const kl_step *step, kl_attempts *attempts) {
    attempts->count = 0;
    for (size_t g = 0; g < step->granted.count; g++)
        if (!step->granted.at[g].worker && !kl_list_push(attempts, step->granted.at[g].attempt)) return false;
    /* Servers need them by slot. Even a step's first leases may be out of order, as suspects go first. */
    bool is_sorted = true;
    for (size_t i = 1; i < attempts->count; i++)
        is_sorted &= attempts->at[i - 1].first < attempts->at[i].first;
    if (!is_sorted) qsort(attempts->at, attempts->count, sizeof *attempts->at, by_first_slot);
    return true;
}

static bool needs_norm(const kl_context *ctx) {
    const kl_step *step = ctx->step;
    return step->plan.work == KL_TRAIN && step->is_finite &&
           (ctx->spec->job.clip_norm > 0 || step->plan.sampled);
}

/* A slot that is committed alone needs no round to the servers, because its worker knows its norm. */
bool kl_committer_measure(kl_committer *c) {
    kl_context *ctx = c->ctx;
    if (!needs_norm(ctx) || ctx->step->per_lane) return false;
    kl_attempts attempts = {0};
    kl_buf bytes = {0};
    bool listed = list_accepted(ctx->step, &attempts);
    kl_attempts_codec(&(kl_codec){.out = &bytes}, &attempts);
    if (kl_context_need(ctx, listed && !bytes.failed))
        kl_members_tell_holders(&ctx->members,
                                &(kl_message){KL_MEASURE, *ctx->generation, .bytes = kl_span_of(&bytes)});
    free(attempts.at);
    kl_buf_free(&bytes);
    return true;
}

bool kl_committer_on_norms(kl_committer *c, kl_member *server, kl_span norms) {
    if (!server->owes) return false;
    kl_reader in = kl_reader_of(norms);
    for (uint32_t p = 0; p < c->ctx->spec->partitions.count; p++)
        if ((int)kl_map_primary(c->ctx->map, p) == server->position) c->squares[p] = kl_read_f64(&in);
    if (in.failed || in.left) return false;
    server->owes = false;
    return true;
}

/* The sum is taken in partition order, so that it does not depend on which server holds what. */
static double gradient_squares(const kl_committer *c) {
    if (c->ctx->step->per_lane) return c->ctx->step->squares;
    double squares = 0;
    for (size_t p = 0; p < c->ctx->spec->partitions.count; p++) squares += c->squares[p];
    return squares;
}

static double weighting_scale(const kl_context *ctx, const kl_slot_totals *totals) {
    const kl_step_plan *plan = &ctx->step->plan;
    if (!totals->weight) return 1;
    kl_place place = kl_sampler_place(&ctx->spec->job, (uint64_t)plan->number, plan->stride, 0);
    return kl_slot_totals_scale(totals, &ctx->spec->job, place.step_records);
}

/* This is the formula of torch's clip_grad_norm_. A worker has weighted a slot's gradient by the slot's share
 * of the step, which is undone for a slot that is clipped alone. */
static double clipping_scale(const kl_context *ctx, double squares) {
    const kl_job *job = &ctx->spec->job;
    const kl_step *step = ctx->step;
    double norm = sqrt(squares);
    if (step->per_lane) {
        uint32_t slot = step->granted.at[kl_step_first_accepted(step)].attempt.first;
        kl_place place = kl_sampler_place(job, (uint64_t)step->plan.number, 1, slot);
        if (!place.count) return 1;
        norm = norm * place.step_records / place.count;
    }
    return job->clip_norm > 0 ? fmin(1, job->clip_norm / (norm + 1e-6)) : 1;
}

static void append_loss(kl_commit *commit, double loss, uint32_t stride, int64_t kept_step) {
    kl_buf *losses = &commit->losses;
    int64_t unkept = KL_MAX(commit->step - kept_step, 0), steps = KL_MIN(stride, MOST_UNKEPT_LOSSES);
    size_t keep_bytes = (size_t)KL_MIN(unkept, MOST_UNKEPT_LOSSES - steps) * sizeof(float);
    if (losses->size > keep_bytes) {
        memmove(losses->data, losses->data + losses->size - keep_bytes, keep_bytes);
        losses->size = keep_bytes;
    }
    while (steps--) kl_write_bytes(losses, &(float){(float)loss}, sizeof(float));
    if (losses->failed) kl_buf_free(losses);
}

/* A step counts as skipped if any of its passes is. */
static uint32_t count_skipped_in_row(const kl_commit *last, const kl_step *step) {
    uint32_t count = last->train_stats.skipped_in_row;
    if (!step->is_finite) return count + 1;
    return step->plan.amends || (last->skipped && last->revision) ? count : 0;
}

/* Adds the slots to the totals in slot order, so that the metrics do not depend on who computed what. Returns
 * false if the epoch has too many names of metrics. */
static bool count_slots(kl_committer *c, uint32_t first, uint32_t end, int64_t kept_step,
                        kl_slot_totals *totals) {
    const kl_step *step = c->ctx->step;
    kl_train_stats *stats = &c->commit.train_stats;
    uint32_t stride = step->plan.stride;
    if (kl_context_ends_period(c->ctx) && !step->plan.amends) {
        stats->epoch_loss_sum = 0;
        stats->epoch_records = stats->epoch_metrics.count = 0;
    }
    c->commit.figures.count = 0;
    stats->skipped_steps += !step->is_finite && !step->plan.amends;
    stats->skipped_in_row = count_skipped_in_row(&c->commit, step);
    for (uint32_t s = first; step->is_finite && s < end; s++) {
        kl_slot_totals_add(totals, step->slots[s].records, step->slots[s].weight, step->slots[s].loss);
        if (!kl_metrics_merge(&stats->epoch_metrics, &step->slots[s].metrics)) return false;
        if (c->ctx->spec->job.worker_updates) kl_metrics_merge(&c->commit.figures, &step->slots[s].metrics);
    }
    double loss = kl_slot_totals_loss(totals);
    if (c->ctx->spec->job.worker_updates) c->commit.loss = loss;
    if (step->plan.amends) return true; /* The first pass has counted the batch. */
    append_loss(&c->commit, loss, stride, kept_step);
    stats->samples += totals->records;
    if (!kl_slot_totals_have_loss(totals)) return true;
    stats->epoch_records += totals->records;
    stats->epoch_loss_sum += loss * (double)totals->records;
    double recent_steps = fmin((double)(c->commit.step + stride), RECENT_STEPS);
    double weight = isfinite(stats->recent_loss) ? fmin(stride / recent_steps, 1) : 1;
    stats->recent_loss = (weight < 1 ? (1 - weight) * stats->recent_loss : 0) + weight * loss;
    return true;
}

static bool count_step(kl_committer *c, int64_t kept_step, kl_slot_totals *totals) {
    const kl_step *step = c->ctx->step;
    kl_commit *commit = &c->commit;
    if (!step->per_lane) return count_slots(c, 0, step->slot_count, kept_step, totals);
    const kl_granted *slot = &step->granted.at[kl_step_first_accepted(step)];
    commit->cursors.at[slot->attempt.first]++;
    commit->train_stats.stalest =
        KL_MAX(commit->train_stats.stalest, (uint32_t)(commit->step - slot->version));
    return count_slots(c, slot->attempt.first, slot->attempt.first + 1, kept_step, totals);
}

static bool choose_optimizers(const kl_context *ctx, kl_optimizers *optimizers) {
    if (!kl_spec_scheduled(ctx->spec, (uint64_t)ctx->step->plan.number, optimizers)) return false;
    for (size_t g = 0; g < ctx->step->tuned.count; g++) optimizers->at[g] = ctx->step->tuned.at[g];
    return true;
}

/* Training has diverged if too many steps in a row were skipped, or if all of the job's were. This is checked
 * before the commit, so that no checkpoint or successor finds the job past that point. */
static bool has_diverged(kl_context *ctx) {
    const kl_train_stats *stats = &ctx->commit->train_stats;
    if (ctx->step->is_finite) return false;
    uint32_t most = ctx->spec->job.worker_updates ? MOST_SKIPPED_BY_SCALERS : MOST_SKIPPED_IN_ROW;
    bool is_last = ctx->commit->step + ctx->step->plan.stride == (int64_t)kl_sampler_commits(&ctx->spec->job);
    if (stats->skipped_in_row + 1 < most && (!is_last || stats->samples)) return false;
    kl_context_fail(
        ctx, KL_EFAILED,
        "training diverged: the gradients of %u steps in a row, up to step %lld, were not finite; "
        "lower the learning rate (--lr), or clip them, and train into a new folder",
        stats->skipped_in_row + 1, (long long)ctx->step->plan.number);
    return true;
}

/* Chains the commit to the one before it, and sends it. */
static bool publish(kl_committer *c) {
    kl_context *ctx = c->ctx;
    c->commit.generation = *ctx->generation;
    c->commit.parent_hash = kl_commit_hash(kl_span_of(&c->bytes));
    c->commit.values_hash = kl_commit_hash(kl_span_of(ctx->call_values));
    c->bytes.size = 0;
    kl_commit_write(&c->bytes, &c->commit);
    if (!kl_context_need(ctx, !c->bytes.failed)) return false;
    kl_members_tell_holders(&ctx->members,
                            &(kl_message){KL_COMMIT, *ctx->generation, .bytes = kl_span_of(&c->bytes)});
    return true;
}

void kl_committer_amend(kl_committer *c, const kl_validation *validation, bool stops) {
    c->commit.revision++;
    c->commit.attempts.count = 0;
    c->commit.validation = *validation;
    c->commit.stopped |= stops;
    publish(c);
}

bool kl_committer_commit(kl_committer *c, int64_t kept_step, bool stops) {
    kl_context *ctx = c->ctx;
    const kl_step *step = ctx->step;
    kl_commit *commit = &c->commit;
    if (has_diverged(ctx)) return false;
    kl_slot_totals totals = {0};
    if (step->plan.work == KL_TRAIN && !count_step(c, kept_step, &totals)) {
        kl_context_fail(ctx, KL_EINVAL, "an epoch has more than %d named figures", KL_MAX_METRICS);
        return false;
    }
    if (!kl_slot_totals_agree(&totals)) {
        kl_context_fail(
            ctx, KL_EINVAL,
            "the loss of step %lld is a sum in some slots and a mean in others: give each slot its "
            "weight, as with job.backward(weight=)",
            (long long)step->plan.number);
        return false;
    }
    if (!step->is_finite && commit->train_stats.skipped_steps <= MOST_SKIPPED_IN_ROW)
        kl_logf(&ctx->io->log, "step %lld is skipped: a gradient was not finite",
                (long long)step->plan.number);
    bool measured = needs_norm(ctx);
    double squares = measured ? gradient_squares(c) : 0, scale = weighting_scale(ctx, &totals);
    uint64_t wall_us = ctx->io->wall_us;
    commit->step += step->plan.amends ? 0 : step->plan.stride;
    commit->revision = step->plan.amends ? commit->revision + 1 : 0;
    commit->stopped |= stops;
    commit->skipped = !step->is_finite;
    commit->scale = scale * (measured ? clipping_scale(ctx, squares * scale * scale) : 1);
    commit->train_stats.wall_us = wall_us;
    commit->train_stats.train_us = commit->step ? wall_us - KL_MIN(ctx->log.origin_wall_us, wall_us) : 0;
    if (!kl_context_need(ctx, list_accepted(step, &commit->attempts) &&
                                  kl_buf_assign(&commit->digests, kl_span_of(&step->digests)) &&
                                  choose_optimizers(ctx, &commit->optimizers)))
        return false;
    kl_adaptive_batch_fill_commit(c->batch, commit, squares, &totals);
    if (!publish(c)) return false;
    if (!step->plan.amends) kl_run_log_note_commit(&ctx->log, commit, step);
    return true;
}

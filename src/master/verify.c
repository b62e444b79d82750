#include "master/verify.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_DOUBLINGS = 20 };

void kl_verifier_free(kl_verifier *v) { free(v->checks.at); }

void kl_verifier_cancel(kl_verifier *v) { v->checks.count = 0; }

bool kl_verifier_is_due(const kl_verifier *v) {
    double share = v->ctx->config.policy.verify, done = (double)kl_commit_updates(v->ctx->commit);
    return ceil((done + 1) * share) > ceil(done * share);
}

static kl_vote vote_of(const kl_member *worker, uint64_t digest) {
    return (kl_vote){worker->id, worker->launch, digest, worker->pid};
}

void kl_verifier_add(kl_verifier *v, const kl_member *worker, kl_attempt attempt, uint64_t digest) {
    kl_check check = {attempt, .votes = {vote_of(worker, digest)}, .vote_count = 1};
    kl_context_need(v->ctx, kl_list_push(&v->checks, check));
}

static bool has_voted(const kl_check *check, const kl_member *worker) {
    for (uint32_t i = 0; i < check->vote_count; i++)
        if (check->votes[i].worker == worker->id) return true;
    return false;
}

/* The search starts after the attempt's own worker, so that all of a step's checks can run at once. If the
 * best candidate is busy the check waits for it, until the check is late. */
static kl_member *choose_checker(const kl_members *members, const kl_check *check, bool is_late) {
    size_t start = 0, count = members->workers.count;
    while (start < count && members->workers.at[start]->id != check->votes[0].worker) start++;
    kl_member *best = NULL;
    for (size_t i = 1; i <= count; i++) {
        kl_member *worker = members->workers.at[(start + i) % count];
        if (worker->leaving || has_voted(check, worker) || (is_late && worker->busy)) continue;
        if (!worker->busy && !worker->blame && !worker->excluded_us) return worker;
        if (!best || worker->blame < best->blame || (worker->blame == best->blame && best->excluded_us))
            best = worker;
    }
    return best && !best->busy ? best : NULL;
}

/* Each worker gets twice as long as the last, or slots that are slow for all would be passed on for ever. */
static bool is_late(const kl_context *ctx, const kl_check *check) {
    uint64_t patience_us = kl_slots_patience_us(ctx->step, check->attempt.count);
    return ctx->io->now_us - check->asked_us > patience_us << KL_MIN(check->times_late, MOST_DOUBLINGS);
}

static void ask(kl_verifier *v, kl_check *check, kl_member *worker) {
    const kl_context *ctx = v->ctx;
    check->times_late += check->asked != NULL;
    check->asked = worker;
    check->asked_us = ctx->io->now_us;
    check->attempt.number = kl_scheduler_occupy(v->scheduler, worker);
    kl_lease lease = {.work = KL_TRAIN,
                      .step = ctx->step->plan.number,
                      .version = ctx->commit->step,
                      .attempt = check->attempt,
                      .proof = KL_ONLY_DIGEST,
                      .stride = ctx->step->plan.stride};
    kl_send(ctx->io, worker->conn, &(kl_message){KL_LEASE, *ctx->generation, .lease = lease}, NULL);
}

bool kl_verifier_lease(kl_verifier *v) {
    kl_context *ctx = v->ctx;
    bool all_confirmed = true;
    for (size_t c = 0; c < v->checks.count; c++) {
        kl_check *check = &v->checks.at[c];
        all_confirmed &= check->confirmed;
        if (!check->asked_us) check->asked_us = ctx->io->now_us;
        bool late = is_late(ctx, check);
        kl_member *checker =
            check->confirmed || (check->asked && !late) ? NULL : choose_checker(&ctx->members, check, late);
        if (checker) ask(v, check, checker);
    }
    if (all_confirmed) ctx->log.verified_slots += ctx->step->slot_count;
    return all_confirmed;
}

kl_check *kl_verifier_find(const kl_verifier *v, const kl_member *worker) {
    for (size_t c = 0; c < v->checks.count; c++)
        if (v->checks.at[c].asked == worker) return &v->checks.at[c];
    return NULL;
}

static uint64_t convict(kl_context *ctx, kl_vote wrong, uint32_t slot) {
    const kl_member *worker = kl_members_find(&ctx->members, wrong.worker);
    kl_faulty_worker faulty = {
        .id = wrong.worker, .launch = wrong.launch, .pid = wrong.pid, .step = ctx->step->plan.number};
    snprintf(faulty.host, sizeof faulty.host, "%s", worker ? worker->host : "");
    kl_controller_add_faulty(&ctx->control, faulty);
    kl_run_log_event(
        &ctx->log, KL_ALOUD, "evicted",
        "worker %u%s%s computed a wrong gradient for slot %u of step %lld: two others agree on another",
        wrong.pid, *faulty.host ? " on " : "", faulty.host, slot, (long long)faulty.step);
    return wrong.worker;
}

uint64_t kl_verifier_vote(kl_verifier *v, kl_check *check, uint64_t digest) {
    const kl_vote *votes = check->votes;
    check->votes[check->vote_count++] = vote_of(check->asked, digest);
    check->asked = NULL;
    check->confirmed = votes[0].digest == votes[1].digest;
    if (check->vote_count == 2) return 0;
    if (digest == votes[0].digest) return convict(v->ctx, votes[1], check->attempt.first);
    if (digest == votes[1].digest) return convict(v->ctx, votes[0], check->attempt.first);
    kl_context_fail(v->ctx, KL_EFAILED,
                    "three workers got three gradients for slot %u of step %lld: make the gradient code "
                    "deterministic, or leave --verify out",
                    check->attempt.first, (long long)v->ctx->step->plan.number);
    return 0;
}

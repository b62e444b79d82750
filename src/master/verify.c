/* verify.c: --verify. Before a chosen step is committed, other workers compute its attempts again and send
 * only digests. Where two differ a third decides, and the step is done again without the one that was wrong.
 */
#include <math.h>
#include <stdio.h>

#include "base/json.h"
#include "master/state.h"

enum { MOST_DOUBLINGS = 20 };

bool kl_master_is_to_verify(const kl_master *m) {
    double share = m->config.policy.verify, done = (double)kl_commit_updates(&m->commit);
    return ceil((done + 1) * share) > ceil(done * share);
}

static kl_vote vote_of(const kl_member *worker, uint64_t digest) {
    return (kl_vote){worker->id, worker->launch, digest, worker->pid};
}

void kl_master_add_check(kl_master *m, const kl_member *worker, kl_attempt attempt, uint64_t digest) {
    kl_check check = {attempt, .votes = {vote_of(worker, digest)}, .vote_count = 1};
    kl_master_need(m, kl_list_push(&m->step.checks, check));
}

static bool has_voted(const kl_check *check, const kl_member *worker) {
    for (uint32_t v = 0; v < check->vote_count; v++)
        if (check->votes[v].worker == worker->id) return true;
    return false;
}

/* The search starts after the attempt's own worker, so that all of a step's checks can run at once. One that
 * is busy is waited for, unless it has been so for too long. */
static kl_member *choose_checker(const kl_master *m, const kl_check *check, bool is_late) {
    size_t start = 0;
    while (start < m->workers.count && m->workers.at[start]->id != check->votes[0].worker) start++;
    kl_member *best = NULL;
    for (size_t i = 1; i <= m->workers.count; i++) {
        kl_member *worker = m->workers.at[(start + i) % m->workers.count];
        if (worker->leaving || has_voted(check, worker) || (is_late && worker->busy)) continue;
        if (!worker->busy && !worker->blame && !worker->excluded_us) return worker;
        if (!best || worker->blame < best->blame || (worker->blame == best->blame && best->excluded_us))
            best = worker;
    }
    return best && !best->busy ? best : NULL;
}

/* Each worker gets twice as long as the last, or slots that are slow for all would go round for ever. */
static bool is_late(const kl_master *m, const kl_check *check) {
    return m->io->now_us - check->asked_us > kl_master_late_us(m, check->attempt.count)
                                                 << KL_MIN(check->lates, MOST_DOUBLINGS);
}

void kl_master_schedule_checks(kl_master *m) {
    bool all_confirmed = true;
    for (size_t c = 0; c < m->step.checks.count; c++) {
        kl_check *check = &m->step.checks.at[c];
        all_confirmed &= check->confirmed;
        if (!check->asked_us) check->asked_us = m->io->now_us;
        bool late = is_late(m, check);
        kl_member *checker =
            check->confirmed || (check->asked && !late) ? NULL : choose_checker(m, check, late);
        if (!checker) continue;
        check->lates += check->asked != NULL;
        check->asked = checker;
        check->asked_us = m->io->now_us;
        check->attempt.number = ++m->step.next_attempt;
        check->asked->busy++;
        kl_lease lease = {KL_TRAIN,       m->step.number,          m->commit.step,
                          check->attempt, .proof = KL_ONLY_DIGEST, .stride = m->step.stride};
        kl_send(m->io, check->asked->conn, &(kl_message){KL_LEASE, m->generation, .lease = lease}, NULL);
    }
    if (!all_confirmed) return;
    m->report.verified_slots += m->step.slot_count;
    kl_master_on_verified(m);
}

static kl_check *find_check(const kl_master *m, const kl_member *worker) {
    for (size_t c = 0; m->phase == KL_VERIFYING && c < m->step.checks.count; c++)
        if (m->step.checks.at[c].asked == worker) return &m->step.checks.at[c];
    return NULL;
}

bool kl_master_is_check(const kl_master *m, const kl_member *worker, kl_generation generation,
                        uint64_t attempt) {
    const kl_check *check = find_check(m, worker);
    return check && generation == m->generation && check->attempt.number == attempt;
}

static void convict(kl_master *m, kl_vote wrong, uint32_t slot) {
    kl_member *worker = kl_master_member(m, wrong.worker);
    const char *host = worker ? worker->host : "";
    kl_faulty_worker faulty = {wrong.worker, wrong.launch, wrong.pid, m->step.number, ""};
    snprintf(faulty.host, sizeof faulty.host, "%s", host);
    kl_controller_add_faulty(&m->control, faulty);
    kl_master_event(
        m, "evicted",
        "worker %u%s%s computed a wrong gradient for slot %u of step %lld: two others agree on another",
        wrong.pid, *host ? " on " : "", host, slot, (long long)m->step.number);
    m->step.checks.count = 0;
    m->phase = KL_RECORDING; /* so that nothing is dealt until it has gone */
    if (worker)
        kl_master_dismiss(
            m, worker, (kl_outcome){KL_EFAILED, "this worker computed a wrong gradient: check its hardware"},
            "is evicted");
    if (m->phase == KL_RECORDING) kl_master_next(m);
}

static void count_votes(kl_master *m, kl_check *check) {
    const kl_vote *votes = check->votes;
    check->confirmed = votes[0].digest == votes[1].digest;
    if (check->vote_count == 2)
        kl_master_schedule_checks(m);
    else if (votes[2].digest == votes[0].digest || votes[2].digest == votes[1].digest)
        convict(m, votes[votes[2].digest == votes[0].digest], check->attempt.first);
    else
        kl_master_fail(m, KL_EFAILED,
                       "three workers got three gradients for slot %u of step %lld: make the gradient code "
                       "deterministic, or leave --verify out",
                       check->attempt.first, (long long)m->step.number);
}

/* A worker that could not pull has met a fault that only leasing knows how to deal with. */
void kl_master_on_checked(kl_master *m, kl_member *worker, const uint64_t *digest) {
    kl_check *check = find_check(m, worker);
    if (!check) return;
    check->asked = NULL;
    if (!digest) {
        kl_master_next(m);
        return;
    }
    check->votes[check->vote_count++] = vote_of(worker, *digest);
    count_votes(m, check);
}

/* scheduler.c: getting every slot of one step computed once, by whichever workers there are. */
#include <stdio.h>
#include <stdlib.h>

#include "job/slot_tree.h"
#include "master/state.h"

enum { START_WAIT_US = 2000000 }; /* for the rest of the workers, after the first */

void kl_master_lease(kl_master *m, kl_work work, int64_t step) {
    m->phase = KL_LEASING;
    m->step.work = work;
    m->step.number = step;
    kl_master_choose_stride(m);
    m->step.slot_count = work == KL_TRAIN ? m->spec->job.slots : 1;
    m->step.covered = 0;
    m->step.granted.count = m->step.tuned.count = 0;
    m->step.open = m->step.is_finite = true;
    m->step.dealt = m->step.redealt = false;
    m->step.verified = work == KL_TRAIN && kl_master_is_to_verify(m);
    m->step.checks.count = 0;
    m->step.since_us = m->io->now_us;
    kl_master_recall_suspects(m);
    for (size_t i = 0; i < m->workers.count; i++) m->workers.at[i]->failed = false;
    kl_master_schedule(m);
}

typedef struct {
    kl_member *workers[KL_MAX_MEMBERS];
    uint32_t worker_count;
    bool taken[KL_MAX_SLOTS];
    uint32_t open_count;
    uint32_t queued;
} scheduling_round;

/* While a slot is on trial the others wait, so that a step whose slots all kill costs few workers. */
static void find_open_slots(const kl_master *m, scheduling_round *schedule) {
    for (uint32_t s = 0; s < m->step.slot_count; s++)
        schedule->taken[s] = m->poison.pause_us && s != m->poison.accused.first;
    for (size_t g = 0; g < m->step.granted.count; g++) {
        const kl_granted *granted = &m->step.granted.at[g];
        if (granted->late && granted->worker) continue;
        for (uint32_t s = 0; s < granted->attempt.count; s++)
            schedule->taken[granted->attempt.first + s] = true;
    }
    schedule->open_count = 0;
    for (uint32_t s = 0; s < m->step.slot_count; s++) schedule->open_count += !schedule->taken[s];
}

static bool is_idle(const kl_member *worker) { return !worker->busy && !worker->leaving; }

/* The idle ones with the least blame, in the order of joining, so that each keeps its lanes from step to
 * step. One that is blamed still gets the slots of a fresh step that are left over, and with them a chance to
 * clear itself. */
static void find_idle_workers(const kl_master *m, scheduling_round *schedule) {
    uint32_t least = UINT32_MAX;
    for (size_t i = 0; i < m->workers.count; i++)
        if (is_idle(m->workers.at[i])) least = KL_MIN(least, m->workers.at[i]->blame);
    schedule->worker_count = 0;
    for (int pass = 0; pass < (m->step.dealt ? 1 : 2); pass++) {
        for (size_t i = 0; i < m->workers.count && (!pass || schedule->worker_count < schedule->open_count);
             i++) {
            kl_member *worker = m->workers.at[i];
            if (is_idle(worker) && (worker->blame > least) == pass)
                schedule->workers[schedule->worker_count++] = worker;
        }
    }
}

bool kl_master_grant(kl_master *m, kl_member *worker, int64_t step, uint32_t first, uint32_t count,
                     uint32_t queued) {
    kl_granted granted = {{++m->step.next_attempt, first, count},
                          step,
                          m->commit.step,
                          worker,
                          worker->worker_stats,
                          m->io->now_us,
                          queued,
                          false};
    return kl_master_need(m, kl_list_push(&m->step.granted, granted));
}

/* Leases a run as the nodes of the tree that make it up. */
static void grant(kl_master *m, scheduling_round *schedule, kl_member *worker, uint32_t first, uint32_t end) {
    while (first < end) {
        uint32_t count = kl_tree_node(m->step.slot_count, first, end);
        schedule->queued += count;
        schedule->open_count -= count;
        if (!kl_master_grant(m, worker, m->step.number, first, count, schedule->queued)) return;
        for (; count; count--) schedule->taken[first++] = true;
    }
}

static void grant_suspects(kl_master *m, scheduling_round *schedule) {
    for (uint32_t s = 0; s < m->step.slot_count && schedule->worker_count; s++) {
        if (schedule->taken[s] || !m->step.slots[s].suspect) continue;
        schedule->queued = 0;
        grant(m, schedule, schedule->workers[--schedule->worker_count], s, s + 1);
    }
}

static void grant_shares(kl_master *m, scheduling_round *schedule) {
    uint32_t slot = 0, shares[KL_MAX_SLOTS];
    uint32_t count =
        kl_master_balance_load(m, schedule->workers, schedule->worker_count, schedule->open_count, shares);
    for (uint32_t w = 0; w < count && m->phase == KL_LEASING; w++) {
        uint32_t share = shares[w];
        for (schedule->queued = 0; schedule->queued < share && m->phase == KL_LEASING;) {
            while (schedule->taken[slot]) slot++;
            uint32_t end = slot;
            while (end < m->step.slot_count && !schedule->taken[end] && end - slot < share - schedule->queued)
                end++;
            grant(m, schedule, schedule->workers[w], slot, end);
        }
    }
}

static void note_assignment(const kl_master *m, const kl_granted *granted) {
    kl_assignment *held = &granted->worker->dealt;
    if (!granted->worker->busy++)
        *held = (kl_assignment){.work = m->step.work,
                                .step = granted->step,
                                .stride = m->step.stride,
                                .first = granted->attempt.first,
                                .since_us = m->io->now_us};
    held->end = granted->attempt.first + granted->attempt.count;
}

/* A fresh step has no older attempts, so only a later deal need list the live ones. */
void kl_master_send_leases(kl_master *m, size_t from) {
    kl_buf live = {0};
    for (size_t g = 0; g < from; g++) kl_write_u64(&live, m->step.granted.at[g].attempt.number);
    for (size_t g = from; kl_master_need(m, !live.failed) && g < m->step.granted.count; g++) {
        kl_granted *granted = &m->step.granted.at[g];
        kl_lease lease = {m->step.work,
                          granted->step,
                          granted->version,
                          granted->attempt,
                          m->step.dealt ? m->step.granted.at[from].attempt.number : 0,
                          kl_span_of(&live),
                          *m->save.newest.name.text != '\0',
                          m->step.verified ? KL_WITH_DIGEST : KL_NO_DIGEST,
                          m->step.stride,
                          m->step.sampled};
        note_assignment(m, granted);
        granted->worker->told_us = m->io->now_us;
        kl_send(m->io, granted->worker->conn, &(kl_message){KL_LEASE, m->generation, .lease = lease}, NULL);
    }
    kl_buf_free(&live);
    if (m->step.work == KL_TRAIN && !m->report.origin_wall_us)
        m->report.origin_wall_us = m->io->wall_us - m->commit.train_stats.train_us;
    m->step.redealt = m->step.dealt;
    m->step.dealt = true;
}

static bool waits_for_workers(kl_master *m) {
    if (m->workers.count >= m->control.record.workers || m->control.took_over ||
        (m->declared_us && m->io->now_us - m->declared_us > START_WAIT_US))
        m->awaits_workers = false;
    uint32_t needed = kl_master_workers_needed(m);
    return m->step.work == KL_TRAIN && (m->awaits_workers || (needed && kl_master_count_workers(m) < needed));
}

void kl_master_schedule(kl_master *m) {
    if (m->phase == KL_VERIFYING) kl_master_schedule_checks(m);
    if (m->phase != KL_LEASING || !m->step.open || waits_for_workers(m) || kl_master_pauses_for_trial(m))
        return;
    if (kl_master_schedules_lanes(m)) {
        kl_master_schedule_lanes(m);
        return;
    }
    scheduling_round schedule;
    find_open_slots(m, &schedule);
    find_idle_workers(m, &schedule);
    size_t from = m->step.granted.count;
    grant_suspects(m, &schedule);
    grant_shares(m, &schedule);
    m->step.open = schedule.open_count || m->poison.pause_us;
    if (from == m->step.granted.count || m->phase != KL_LEASING) return;
    kl_master_send_leases(m, from);
}

static kl_granted *find_granted(kl_master *m, const kl_member *worker, kl_generation generation,
                                uint64_t number) {
    if (m->phase != KL_LEASING || generation != m->generation) return NULL;
    size_t low = 0, high = m->step.granted.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        kl_granted *granted = &m->step.granted.at[middle];
        if (granted->attempt.number == number) return granted->worker == worker ? granted : NULL;
        if (granted->attempt.number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

static void withdraw(kl_master *m, size_t index) {
    kl_list_remove(&m->step.granted, index);
    m->step.open = true;
}

static bool read_results(kl_master *m, kl_attempt attempt, const kl_message *done) {
    kl_reader in = kl_reader_of(done->done.slots);
    for (uint32_t s = attempt.first; s < attempt.first + attempt.count; s++) {
        m->step.slots[s].loss = kl_read_f64(&in);
        m->step.slots[s].squares = kl_read_f64(&in);
        kl_metrics_codec(&(kl_codec){.in = &in}, &m->step.slots[s].metrics);
    }
    if (in.failed || in.left) return false;
    if ((attempt.first && !m->spec->job.async) || !done->done.optimizers.size) return true;
    in = kl_reader_of(done->done.optimizers);
    kl_optimizers_codec(&(kl_codec){.in = &in}, &m->step.tuned);
    bool valid = !in.failed && m->step.tuned.count == m->spec->groups.count;
    for (uint32_t g = 0; valid && g < m->step.tuned.count; g++)
        valid = kl_spec_suits_group(m->spec, g, &m->step.tuned.at[g]);
    if (!valid) m->step.tuned.count = 0;
    return valid;
}

/* Live leases that overlap it die here, so none that is accepted ever overlaps another. */
static void accept_attempt(kl_master *m, kl_granted *granted) {
    kl_attempt won = granted->attempt;
    if (m->step.work == KL_TRAIN) {
        uint64_t took_us = (m->io->now_us - granted->start_us) / granted->queued + 1;
        m->step.slot_us = m->step.slot_us ? (7 * m->step.slot_us + took_us) / 8 : took_us;
    } else if (m->step.work == KL_EVALUATE) {
        m->step.evaluation_us = KL_MAX(m->step.evaluation_us, m->io->now_us - granted->start_us + 1);
    }
    kl_master_clear_slots(m, granted->step, won);
    granted->worker->blame = 0;
    granted->worker->failed = false;
    granted->worker = NULL;
    m->step.number = granted->step;
    m->step.covered += won.count;
    for (size_t g = m->step.redealt ? m->step.granted.count : 0; g--;) {
        const kl_granted *other = &m->step.granted.at[g];
        if (other->worker && other->attempt.first < won.first + won.count &&
            won.first < other->attempt.first + other->attempt.count)
            withdraw(m, g);
    }
}

bool kl_master_on_done(kl_master *m, kl_member *worker, const kl_message *done) {
    if (kl_master_is_check(m, worker, done->generation, done->done.attempt)) {
        kl_master_on_checked(m, worker, &done->done.digest);
        return true;
    }
    if (done->done.trained) kl_master_note_times(m, worker, done->done.trained, done->done.times);
    kl_granted *granted = find_granted(m, worker, done->generation, done->done.attempt);
    if (granted) {
        if (!read_results(m, granted->attempt, done)) return false;
        m->step.is_finite &= done->done.is_finite;
        m->step.squares = done->done.squares;
        if (done->done.trained) kl_master_note_traffic(m, done);
        if (m->step.verified) kl_master_add_check(m, worker, granted->attempt, done->done.digest);
        accept_attempt(m, granted);
    }
    if (granted && (m->step.covered == m->step.slot_count || kl_master_schedules_lanes(m)))
        kl_master_on_covered(m);
    else
        kl_master_schedule(m);
    return true;
}

static void dismiss(kl_master *m, kl_member *server) {
    char text[512];
    snprintf(text, sizeof text, "no worker can reach this server at %s: check --listen and --advertise",
             server->address);
    if (server->host_worker) kl_master_distrust_hosts(m);
    kl_master_dismiss(m, server, (kl_outcome){KL_EUNAVAILABLE, text}, "cannot be reached by any worker");
}

void kl_master_on_failed(kl_master *m, kl_member *worker, const kl_message *failed) {
    if (kl_master_is_check(m, worker, failed->generation, failed->failed.attempt)) {
        kl_master_on_checked(m, worker, NULL);
        return;
    }
    kl_granted *granted = find_granted(m, worker, failed->generation, failed->failed.attempt);
    kl_member *server = granted ? kl_master_member(m, failed->failed.blamed) : NULL;
    if (granted) withdraw(m, (size_t)(granted - m->step.granted.at));
    if (server && server->position >= 0) {
        worker->blame++;
        worker->failed = true;
        bool all_failed = true;
        for (size_t i = 0; i < m->workers.count; i++) /* One that hangs will never try. */
            all_failed &= m->workers.at[i]->failed || m->workers.at[i]->dealt.named;
        if (all_failed) dismiss(m, server);
    }
    kl_master_schedule(m);
}

void kl_master_take_back(kl_master *m, kl_member *worker) {
    kl_master_note_lost_worker(m, worker);
    if (m->phase == KL_VERIFYING) kl_master_on_checked(m, worker, NULL);
    if (m->phase != KL_LEASING) return;
    for (size_t g = m->step.granted.count; g--;)
        if (m->step.granted.at[g].worker == worker) withdraw(m, g);
    kl_master_schedule(m);
}

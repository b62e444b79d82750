/* committer.c: from a covered step to its commit, and what comes after it. */
#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "job/job_dir.h"
#include "master/state.h"

enum { MOST_SKIPPED_IN_ROW = 5, RECORD_RETRY_US = 1000000 };

static void run_record(kl_io_task *io_task, kl_storage *storage) {
    const kl_master *m = io_task->context;
    io_task->code = kl_job_dir_write_epoch(storage, m->epochs.writing, m->epochs.record, &io_task->err);
}

/* The metrics exist nowhere else, so the job waits until they can be written. A job that is stopping need
 * not: it ends at this step, and makes them again when it resumes. */
static void end_record(kl_io_task *io_task) {
    kl_master *m = io_task->context;
    if (io_task->code) {
        if (!m->epochs.retry_us)
            kl_logf(&m->io->log, "the job waits until the figures of epoch %u can be written: %s",
                    m->epochs.writing, io_task->err.text);
        m->epochs.fault = io_task->err;
        m->epochs.retry_us = m->io->now_us + RECORD_RETRY_US;
        m->report.due_us = 0;
    } else {
        m->epochs.retry_us = 0;
        m->epochs.last = KL_MAX(m->epochs.last, m->epochs.writing);
    }
    bool waits = io_task->code && !m->stopping && !m->move.evacuating;
    if (m->phase == KL_RECORDING && !waits) kl_master_next(m);
}

static void write_record(kl_master *m) {
    m->epochs.io_task = (kl_io_task){.run = run_record, .done = end_record, .context = m};
    m->io->start(m->io, &m->epochs.io_task);
}

void kl_master_retry_record(kl_master *m) {
    if (m->phase == KL_RECORDING && !m->epochs.io_task.busy && m->io->now_us >= m->epochs.retry_us)
        write_record(m);
}

static uint32_t epochs_done(const kl_master *m) {
    return kl_sampler_epochs_done(&m->spec->job, m->commit.step);
}

static bool is_between_epochs(const kl_master *m) {
    return (uint64_t)m->commit.step % kl_sampler_epoch_commits(&m->spec->job) == 0;
}

/* The next step waits for it, so that no master can find the job past an epoch with no record. */
static void record_epoch(kl_master *m, const kl_metrics *evaluation) {
    const kl_train_stats *train_stats = &m->commit.train_stats;
    m->phase = KL_RECORDING;
    m->epochs.writing = epochs_done(m);
    json_decref(m->epochs.record);
    m->epochs.record = json_pack(
        "{sI sI so so so}", "epoch", (json_int_t)m->epochs.writing, "step", (json_int_t)m->commit.step,
        "loss", kl_json_real(train_stats->epoch_loss_sum / (double)train_stats->epoch_records), "train",
        kl_metrics_to_json(&train_stats->epoch_metrics), "test", kl_metrics_to_json(evaluation));
    if (kl_master_need(m, m->epochs.record)) write_record(m);
}

static bool epoch_needs_record(const kl_master *m) {
    const kl_job *job = &m->spec->job;
    return m->commit.step > 0 && is_between_epochs(m) && epochs_done(m) > m->epochs.last &&
           (job->evaluate || m->commit.train_stats.epoch_metrics.count);
}

void kl_master_next(kl_master *m) {
    m->step.granted.count = 0;
    bool pausing = m->stopping || m->move.evacuating;
    if (m->epochs.io_task.busy) {
        m->phase = KL_RECORDING;
    } else if (m->move.stage && (pausing || kl_master_is_finished(m))) {
        kl_master_recover(m); /* a move keeps checkpoints out, and this ends it */
    } else if (m->move.stage == KL_CAUGHT_UP) {
        kl_master_end_move(m);
    } else if (!pausing && epoch_needs_record(m)) {
        if (m->spec->job.evaluate)
            kl_master_lease(m, KL_EVALUATE,
                            (int64_t)(epochs_done(m) * kl_sampler_epoch_steps(&m->spec->job)));
        else
            record_epoch(m, &(kl_metrics){0});
    } else if (pausing || kl_master_is_finished(m)) {
        m->phase = KL_AWAITING_CHECKPOINT;
        kl_master_plan(m);
        m->save.due_us = 0;
        kl_master_consider_saving(m);
    } else {
        kl_master_lease(m, m->commit.step == KL_NO_VERSION ? KL_INITIALISE : KL_TRAIN, m->commit.step + 1);
    }
}

/* In slot order, so that the metrics do not depend on who computed what. False if there are too many names.
 */
static bool count_slots(kl_master *m, kl_train_stats *train_stats, uint32_t first, uint32_t end) {
    if (is_between_epochs(m)) {
        train_stats->epoch_loss_sum = 0;
        train_stats->epoch_records = train_stats->epoch_metrics.count = 0;
    }
    train_stats->skipped_steps += !m->step.is_finite;
    train_stats->skipped_in_row = m->step.is_finite ? 0 : train_stats->skipped_in_row + 1;
    uint32_t records = 0;
    double loss_sum = 0;
    for (uint32_t s = first; m->step.is_finite && s < end; s++) {
        uint32_t count = kl_sampler_place(&m->spec->job, (uint64_t)m->step.number, m->step.stride, s).count;
        records += count;
        loss_sum += m->step.slots[s].loss * count;
        if (!kl_metrics_merge(&train_stats->epoch_metrics, &m->step.slots[s].metrics)) return false;
    }
    kl_master_note_step_loss(m, records ? loss_sum / records : NAN);
    if (!records) return true;
    train_stats->samples += records;
    train_stats->epoch_records += records;
    train_stats->epoch_loss_sum += loss_sum;
    double recent_steps = fmin((double)(m->commit.step + m->step.stride), 50);
    double weight = isfinite(train_stats->recent_loss) ? fmin(m->step.stride / recent_steps, 1) : 1;
    train_stats->recent_loss =
        (weight < 1 ? (1 - weight) * train_stats->recent_loss : 0) + weight * loss_sum / records;
    return true;
}

/* In async mode, the one that is to be committed. */
static kl_granted *first_accepted(const kl_master *m) {
    kl_granted *granted = m->step.granted.at;
    while (granted->worker) granted++;
    return granted;
}

static bool count_step(kl_master *m, kl_commit *commit) {
    if (!m->spec->job.async) return count_slots(m, &commit->train_stats, 0, m->spec->job.slots);
    const kl_granted *slot = first_accepted(m);
    commit->cursors.at[slot->attempt.first]++;
    commit->train_stats.stalest =
        KL_MAX(commit->train_stats.stalest, (uint32_t)(commit->step - slot->version));
    return count_slots(m, &commit->train_stats, slot->attempt.first, slot->attempt.first + 1);
}

static int by_first_slot(const void *a, const void *b) {
    return KL_COMPARE(((const kl_attempt *)a)->first, ((const kl_attempt *)b)->first);
}

static bool list_attempts(const kl_master *m, kl_attempts *attempts) {
    attempts->count = 0;
    for (size_t g = 0; g < m->step.granted.count; g++)
        if (!m->step.granted.at[g].worker && !kl_list_push(attempts, m->step.granted.at[g].attempt))
            return false;
    if (m->step.redealt && attempts->count)
        qsort(attempts->at, attempts->count, sizeof *attempts->at, by_first_slot);
    return true;
}

static bool choose_optimizers(const kl_master *m, kl_optimizers *optimizers) {
    if (!kl_spec_scheduled(m->spec, (uint64_t)m->step.number, optimizers)) return false;
    for (size_t g = 0; g < m->step.tuned.count; g++) optimizers->at[g] = m->step.tuned.at[g];
    return true;
}

/* Checked before the commit, so that no checkpoint or successor finds the job past this point. */
static bool has_diverged(kl_master *m) {
    const kl_train_stats *train_stats = &m->commit.train_stats;
    bool last = m->commit.step + m->step.stride == (int64_t)kl_sampler_commits(&m->spec->job);
    if (m->step.is_finite ||
        (train_stats->skipped_in_row + 1 < MOST_SKIPPED_IN_ROW && (!last || train_stats->samples)))
        return false;
    kl_master_fail(m, KL_EFAILED,
                   "training diverged: the gradients of %u steps in a row, up to step %lld, were not finite; "
                   "lower the learning rate (--lr), or clip them, and train into a new folder",
                   train_stats->skipped_in_row + 1, (long long)m->step.number);
    return true;
}

static void go_on_with_lanes(kl_master *m) {
    size_t index = (size_t)(first_accepted(m) - m->step.granted.at);
    kl_list_remove(&m->step.granted, index);
    m->step.tuned.count = 0;
    m->step.is_finite = true;
    m->step.since_us = m->io->now_us;
    kl_master_schedule(m);
}

static void commit_step(kl_master *m, double scale) {
    kl_commit *commit = &m->commit;
    if (has_diverged(m)) return;
    if (m->step.number && !count_step(m, commit)) {
        kl_master_fail(m, KL_EINVAL, "an epoch has more than %d named figures", KL_MAX_METRICS);
        return;
    }
    if (!m->step.is_finite && commit->train_stats.skipped_steps <= MOST_SKIPPED_IN_ROW)
        kl_logf(&m->io->log, "step %lld is skipped: a gradient was not finite", (long long)m->step.number);
    commit->step += m->step.stride;
    commit->generation = m->generation;
    commit->parent_hash = kl_commit_hash(kl_span_of(&m->commit_bytes));
    commit->skipped = !m->step.is_finite;
    commit->scale = scale;
    commit->train_stats.wall_us = m->io->wall_us;
    commit->train_stats.train_us =
        commit->step ? m->io->wall_us - KL_MIN(m->report.origin_wall_us, m->io->wall_us) : 0;
    if (!kl_master_need(m, list_attempts(m, &commit->attempts) && choose_optimizers(m, &commit->optimizers)))
        return;
    kl_master_apply_gain(m);
    m->commit_bytes.size = 0;
    kl_commit_write(&m->commit_bytes, commit);
    if (!kl_master_need(m, !m->commit_bytes.failed)) return;
    kl_master_tell_holders(m, &(kl_message){KL_COMMIT, m->generation, .bytes = kl_span_of(&m->commit_bytes)});
    kl_master_note_commit(m);
    if (m->step.work == KL_TRAIN) kl_master_time_commit(m);
    if (kl_master_schedules_lanes(m) && !is_between_epochs(m) && m->move.stage != KL_CAUGHT_UP)
        go_on_with_lanes(m);
    else
        kl_master_next(m);
}

static void measure(kl_master *m) {
    kl_attempts attempts = {0};
    kl_buf bytes = {0};
    bool listed = list_attempts(m, &attempts);
    kl_attempts_codec(&(kl_codec){.out = &bytes}, &attempts);
    if (kl_master_need(m, listed && !bytes.failed)) {
        m->phase = KL_MEASURING;
        kl_master_tell_holders(m, &(kl_message){KL_MEASURE, m->generation, .bytes = kl_span_of(&bytes)});
    }
    free(attempts.at);
    kl_buf_free(&bytes);
}

/* As torch's clip_grad_norm_. */
static double clipping(const kl_master *m, double norm) {
    return m->spec->job.clip_norm > 0 ? fmin(1, m->spec->job.clip_norm / (norm + 1e-6)) : 1;
}

/* A slot that commits alone needs no extra round: its worker knows its norm, weighted by its share of the
 * step. */
static void commit_clipped_slot(kl_master *m) {
    kl_place place =
        kl_sampler_place(&m->spec->job, (uint64_t)m->step.number, 1, first_accepted(m)->attempt.first);
    commit_step(m, place.count ? clipping(m, sqrt(m->step.squares) * place.step_records / place.count) : 1);
}

void kl_master_on_covered(kl_master *m) {
    if (m->step.work == KL_EVALUATE) {
        record_epoch(m, &m->step.slots[0].metrics);
    } else if (m->step.verified) {
        m->phase = KL_VERIFYING;
        kl_master_schedule_checks(m);
    } else {
        kl_master_on_verified(m);
    }
}

void kl_master_on_verified(kl_master *m) {
    if (m->step.work == KL_TRAIN && m->step.is_finite && (m->spec->job.clip_norm > 0 || m->step.sampled))
        (m->spec->job.async ? commit_clipped_slot : measure)(m);
    else
        commit_step(m, 1);
}

bool kl_master_on_norms(kl_master *m, kl_member *server, const kl_message *norms) {
    if (m->phase != KL_MEASURING) return true; /* the job is stopping */
    if (!server->owes) return false;
    kl_reader in = kl_reader_of(norms->bytes);
    for (uint32_t p = 0; p < m->spec->partitions.count; p++)
        if ((int)kl_map_primary(&m->map, p) == server->position) m->step.norms[p] = kl_read_f64(&in);
    if (in.failed || in.left) return false;
    server->owes = false;
    if (kl_master_is_owed(m)) return true;
    double squares = 0;
    for (size_t p = 0; p < m->spec->partitions.count; p++) squares += m->step.norms[p];
    if (m->step.sampled) kl_master_sample_noise(m, squares);
    commit_step(m, clipping(m, sqrt(squares)));
    return true;
}

/* status.c: what people are told: the status and the result. Nothing here decides anything.
 *
 * The status goes to a file a few times a second, and a successor picks its history up from there. */
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"
#include "master/state.h"
#include "monitor/diagnosis.h"

enum { PUBLISH_US = 100000, IDLE_PUBLISH_US = 1000000, PACE_US = 500000, NAG_US = 10000000 };
enum { PUBLISH_WORKER_US = 1000 }; /* a report lists them all, so a large job makes fewer */

static double seconds(uint64_t us) { return (double)us / 1e6; }

/* Under all-reduce the servers that are awaited come with the workers. */
static bool lacks_hosts(const kl_master *m) {
    if (m->phase != KL_GATHERING || !m->spec || !m->plan.uses[1]) return false;
    bool has_no_server = !m->plan.uses[0] && !kl_master_can_place(m);
    return kl_master_count_workers(m) < KL_MAX(kl_master_workers_needed(m), has_no_server);
}

static bool is_paused(const kl_master *m) {
    bool trains = m->phase == KL_VERIFYING || (m->phase == KL_LEASING && m->step.work == KL_TRAIN);
    if (!trains && !lacks_hosts(m)) return false;
    uint32_t workers = kl_master_count_workers(m);
    return workers < kl_master_workers_needed(m) ||
           (!workers && !m->control.record.workers && m->config.policy.workers);
}

static kl_path describe_checks(const kl_master *m) {
    for (size_t c = 0; c < m->step.checks.count; c++)
        if (m->step.checks.at[c].asked)
            return kl_path_of("%s, to verify a gradient", kl_master_name(m, m->step.checks.at[c].asked).text);
    for (size_t c = 0; c < m->step.checks.count; c++) {
        const kl_check *check = &m->step.checks.at[c];
        if (check->vote_count == 2 && !check->confirmed)
            return kl_path_of(
                "workers to join: a third must decide between %u and %u, whose gradients differ",
                check->votes[0].pid, check->votes[1].pid);
    }
    return kl_path_of("a worker to be free, to verify a gradient");
}

static kl_path describe_leases(const kl_master *m) {
    const char *work = m->step.work == KL_INITIALISE ? "the initial weights"
                       : m->step.work == KL_EVALUATE ? "the evaluation"
                                                     : "its slots";
    for (size_t g = 0; g < m->step.granted.count; g++)
        if (m->step.granted.at[g].worker)
            return kl_path_of("%s, for %s", kl_master_name(m, m->step.granted.at[g].worker).text, work);
    return kl_path_of("%s",
                      m->workers.count && !m->awaits_workers ? "a worker to be free" : "workers to join");
}

static kl_path waiting_for(const kl_master *m) {
    if (is_paused(m))
        return kl_path_of("workers to join (%u are here, and %s needs %u)", kl_master_count_workers(m),
                          m->config.policy.min_workers == kl_master_workers_needed(m) &&
                                  m->config.policy.min_workers
                              ? "--min-workers"
                              : "the job",
                          KL_MAX(kl_master_workers_needed(m), 1));
    bool needs_servers = m->phase < KL_EXPORTING && m->phase != KL_LEASING && m->phase != KL_VERIFYING;
    for (size_t i = 0; needs_servers && i < m->servers.count; i++) {
        const kl_member *server = m->servers.at[i];
        if (server->owes || server->saving || (server->copying && m->phase == KL_MOVING))
            return kl_path_of("%s, to %s", kl_master_name(m, server).text,
                              m->phase == KL_INSTALLING || m->phase == KL_MOVING ? "load its partitions"
                              : server->owes                                     ? "answer"
                                                                                 : "write its checkpoint");
    }
    switch (m->phase) {
    case KL_GATHERING:
        if (lacks_hosts(m)) return kl_path_of("workers to join");
        return m->spec ? kl_path_of("servers to join (%u of %u are here)",
                                    kl_master_count_servers(m, !m->plan.uses[0]),
                                    KL_MAX(kl_master_servers_wanted(m, !m->plan.uses[0]), 1))
                       : kl_path_of("a worker to declare the job");
    case KL_LEASING: return describe_leases(m);
    case KL_VERIFYING: return describe_checks(m);
    case KL_RECORDING:
        return kl_path_of("the disk, for the figures of epoch %u%s%s", m->epochs.writing,
                          m->epochs.retry_us ? ": " : "", m->epochs.retry_us ? m->epochs.fault.text : "");
    case KL_EXPORTING: return kl_path_of("the model file to be written");
    case KL_OVER: return kl_path_of("nothing");
    default: return kl_path_of("the disk%s%s", *m->save.fault ? ": " : "", m->save.fault);
    }
}

static json_t *describe_member(const kl_master *m, const kl_member *member) {
    json_t *json = json_pack("{ss sI so}", "role", kl_role_name(member->role), "pid", (json_int_t)member->pid,
                             "host", kl_json_text(member->host));
    kl_master_add_usage(json, member->usage);
    if (member->leaving) json_object_set_new(json, "leaving", json_true());
    if (member->launch) json_object_set_new(json, "launch", kl_json_id(member->launch));
    if (member->excluded_us) json_object_set_new(json, "too_slow", json_true());
    if (member->role == KL_WORKER) {
        json_object_set_new(
            json, "slots",
            json_integer(member->worker_stats == SIZE_MAX
                             ? 0
                             : (json_int_t)m->report.all_worker_stats.at[member->worker_stats].slots));
        for (size_t i = 0; i < m->servers.count; i++)
            if (m->servers.at[i]->host_worker == member->id)
                json_object_set_new(json, "partitions", json_integer(m->servers.at[i]->partitions));
        return json;
    }
    json_object_set_new(json, "address", kl_json_text(member->address));
    json_object_set_new(json, "partitions", json_integer(member->partitions));
    return json;
}

static json_t *list_processes(const kl_master *m) {
    if (m->phase == KL_OVER) return json_array();
    json_t *list = json_pack("[{ss sI so}]", "role", "master", "pid", (json_int_t)m->config.pid, "host",
                             kl_json_text(m->config.host));
    kl_master_add_usage(json_array_get(list, 0), m->report.process_facts.usage);
    for (size_t i = 0; i < m->standbys.count; i++)
        json_array_append_new(list, json_pack("{ss sI so}", "role", "standby", "pid",
                                              (json_int_t)m->standbys.at[i].pid, "host",
                                              kl_json_text(m->standbys.at[i].host)));
    for (size_t i = 0; i < m->servers.count; i++)
        if (!m->servers.at[i]->host_worker || !kl_master_member(m, m->servers.at[i]->host_worker))
            json_array_append_new(list, describe_member(m, m->servers.at[i]));
    for (size_t i = 0; i < m->workers.count; i++)
        json_array_append_new(list, describe_member(m, m->workers.at[i]));
    return list;
}

static json_t *describe_size(kl_size size) {
    return json_pack("{sI sI}", "workers", (json_int_t)size.workers, "servers", (json_int_t)size.servers);
}

static json_t *describe_times(const kl_master *m) {
    const kl_times *times = &m->report.times;
    uint64_t known_us = KL_MIN(times->pull + times->compute + times->push, m->report.step_us);
    return json_pack("{sf sf sf sf}", "pull", seconds(times->pull), "compute", seconds(times->compute),
                     "push", seconds(times->push), "rest", seconds(m->report.step_us - known_us));
}

/* Where it is, and what a successor needs. */
static json_t *describe_master(const kl_master *m) {
    json_t *stalls = json_array();
    for (size_t i = 0; i < m->report.stalls.count; i++) {
        const kl_stall *stall = &m->report.stalls.at[i];
        json_array_append_new(stalls,
                              json_pack("{si sI sI sI}", "role", (int)stall->role, "reached",
                                        (json_int_t)stall->reached, "replayed", (json_int_t)stall->replayed,
                                        "since_us", (json_int_t)stall->since_wall_us));
    }
    return json_pack("{so so so sI sI sI sI so so sb}", "id", kl_json_id(m->config.self.id), "folder",
                     kl_json_text(m->config.folder), "address", kl_json_text(m->config.self.address), "term",
                     (json_int_t)m->config.self.term, "reported_us", (json_int_t)m->io->wall_us, "origin_us",
                     (json_int_t)m->report.origin_wall_us, "committed_us",
                     (json_int_t)m->report.committed_wall_us, "stalls", stalls, "given",
                     describe_size((kl_size){m->config.policy.workers, m->config.policy.servers}),
                     "supervised", m->config.supervised);
}

/* Adds what the status and the result share. Takes `json`. */
static json_t *with_history(const kl_master *m, json_t *json) {
    json_t *workers = json_array();
    for (size_t i = 0; i < m->report.all_worker_stats.count; i++) {
        const kl_worker_stats *worker_stats = &m->report.all_worker_stats.at[i];
        json_array_append_new(workers, json_pack("{so sI sI}", "id", kl_json_id(worker_stats->id), "pid",
                                                 (json_int_t)worker_stats->pid, "slots",
                                                 (json_int_t)worker_stats->slots));
    }
    const kl_train_stats *train_stats = &m->commit.train_stats;
    json_t *history = json_pack(
        "{sI sf sI so so so}", "samples", (json_int_t)m->report.samples, "train_seconds",
        seconds(train_stats->train_us), "skipped_steps", (json_int_t)train_stats->skipped_steps, "recoveries",
        json_deep_copy(m->report.recoveries), "workers", workers, "builds", json_deep_copy(m->report.builds));
    if (m->spec && m->spec->job.async)
        json_object_set_new(history, "max_staleness", json_integer(train_stats->stalest));
    kl_master_describe_batching(m, json);
    if (m->config.policy.verify > 0)
        json_object_update_new(history,
                               json_pack("{sI so}", "verified_slots", (json_int_t)m->report.verified_slots,
                                         "faulty_workers", kl_control_faulty_to_json(&m->control.record)));
    if (!json_object_update_new(json, history)) return json;
    json_decref(json);
    return NULL;
}

/* How long the job has stood still, if that is unusually long; else 0. */
static uint64_t stalled_us(const kl_master *m) {
    uint64_t still_us = m->io->now_us - KL_MAX(m->step.since_us, m->recovery.since_us);
    return still_us >= KL_MAX(NAG_US, 10 * m->step.slot_us * m->step.slot_count) ? still_us : 0;
}

json_t *kl_master_status(const kl_master *m) {
    static const char *const states[] = {"running", "done", "stopped", "failed", "running", "running"};
    const kl_job *job = m->spec ? &m->spec->job : NULL;
    json_int_t step = KL_MAX(m->report.step, 0);
    json_t *status = with_history(
        m, json_pack("{ss sI sI sI sI so sf so sn so so}", "state",
                     is_paused(m) ? "paused" : states[m->end.fate], "step", step, "total_steps",
                     job ? (json_int_t)kl_sampler_commits(job) : 0, "epoch",
                     job && step ? (json_int_t)kl_sampler_epochs_done(job, step - 1) + 1 : 0, "epochs",
                     job ? (json_int_t)job->epochs : 0, "loss",
                     m->commit.step > 0 ? kl_json_real(m->commit.train_stats.recent_loss) : json_null(),
                     "samples_per_second", m->report.samples_per_second, "waiting_for",
                     kl_json_text(waiting_for(m).text), "url", "processes", list_processes(m), "master",
                     describe_master(m)));
    json_object_update_new(
        status, json_pack("{so sI sb so}", "size",
                          describe_size((kl_size){m->control.record.workers, m->control.record.servers}),
                          "replicas", (json_int_t)m->copies, "moving", m->move.stage || m->move.due, "events",
                          json_deep_copy(m->report.events)));
    kl_master_describe_goodput(m, status);
    json_object_set_new(status, "strategy", json_string(kl_strategy_name(m->plan.strategy.kind)));
    if (m->report.step_us) json_object_set_new(status, "times", describe_times(m));
    if (stalled_us(m)) json_object_set_new(status, "stalled_seconds", json_real(seconds(stalled_us(m))));
    if (m->report.process_facts.url)
        json_object_set_new(status, "url", kl_json_text(m->report.process_facts.url));
    if (*m->save.newest.name.text)
        json_object_set_new(status, "checkpoint_step", json_integer(m->save.newest.step));
    else if (m->report.saved_step >= 0 && !m->recovery.saw_damage)
        json_object_set_new(status, "checkpoint_step", json_integer(m->report.saved_step));
    if (*m->save.fault) json_object_set_new(status, "checkpoint_error", kl_json_text(m->save.fault));
    if (m->end.fate == KL_MASTER_FAILED) json_object_set_new(status, "error", kl_json_text(m->end.err.text));
    kl_master_describe_poison(m, status);
    return status;
}

json_t *kl_master_result(kl_master *m) {
    kl_master_end_stalls(m, INT64_MAX);
    const kl_train_stats *train_stats = &m->commit.train_stats;
    return with_history(
        m, json_pack("{ss sI sI sn so}", "state", "done", "steps", (json_int_t)m->commit.step, "epochs",
                     (json_int_t)m->spec->job.epochs, "model_sha256", "loss",
                     kl_json_real(train_stats->epoch_loss_sum / (double)train_stats->epoch_records)));
}

static void run_publish(kl_io_task *io_task, kl_storage *storage) {
    kl_master *m = io_task->context;
    io_task->code =
        kl_storage_put_json(storage, KL_STATUS_FILE, m->report.writing, KL_PUT_REPORT, &io_task->err);
    m->report.found_done = m->report.deserted && kl_job_dir_is_done(storage);
}

/* A disk that fails is reported by the next checkpoint, but KL_EFAILED means that the folder is no longer
 * this job's. An earlier master that had not heard of this one may have finished the job, and released the
 * workers. */
static void end_publish(kl_io_task *io_task) {
    kl_master *m = io_task->context;
    if (io_task->code == KL_EFAILED) kl_master_fail(m, io_task->code, "%s", io_task->err.text);
    if (m->report.found_done && m->phase < KL_AWAITING_CHECKPOINT) kl_master_finish(m, KL_MASTER_SUPERSEDED);
}

static void keep_pace(kl_master *m) {
    uint64_t now_us = m->io->now_us, span_us = now_us - m->report.paced_us;
    if (!m->settled || span_us < (m->report.samples_per_second > 0 ? PACE_US : PUBLISH_US)) return;
    uint64_t samples = m->report.samples - m->report.paced_samples;
    if (!samples && span_us < NAG_US) return; /* steps may be long */
    m->report.samples_per_second = (double)samples / seconds(span_us);
    uint64_t steps = (uint64_t)(m->report.step - m->report.paced_step);
    uint64_t turns =
        steps * (m->spec->job.async ? 1 : KL_MAX(KL_MIN(m->workers.count, m->spec->job.slots), 1));
    const kl_times *spent = &m->report.spent;
    if (steps) {
        m->report.step_us = span_us / steps;
        m->report.times = (kl_times){spent->pull / turns, spent->compute / turns, spent->push / turns};
    }
    m->report.spent = (kl_times){0};
    m->report.paced_step = m->report.step;
    m->report.paced_us = now_us;
    m->report.paced_samples = m->report.samples;
}

/* A job that stands still says why, ever less often. */
static void nag(kl_master *m) {
    uint64_t now_us = m->io->now_us, still_us = stalled_us(m);
    if (!still_us || now_us - m->report.nagged_us < still_us / 2) return;
    m->report.nagged_us = now_us;
    json_t *status = kl_master_status(m);
    kl_logf(&m->io->log, "no step for %.0f s: waiting for %s", seconds(still_us), waiting_for(m).text);
    kl_logf(&m->io->log, "what to do: %s", kl_stall_advice(status));
    json_decref(status);
}

void kl_master_publish(kl_master *m) {
    keep_pace(m);
    nag(m);
    if (m->phase == KL_OVER || m->report.io_task.busy || m->io->now_us < m->report.due_us) return;
    m->report.deserted = !m->workers.count;
    bool moved = kl_json_get_integer(m->report.writing, "step") != m->report.step;
    if (m->report.due_us && !moved && m->io->now_us < m->report.due_us + IDLE_PUBLISH_US) return;
    m->report.due_us =
        m->io->now_us + KL_MIN(KL_MAX(PUBLISH_US, m->workers.count * PUBLISH_WORKER_US), IDLE_PUBLISH_US);
    json_decref(m->report.writing);
    m->report.writing = kl_master_status(m);
    if (!m->report.writing) return;
    m->report.io_task = (kl_io_task){.run = run_publish, .done = end_publish, .context = m};
    m->io->start(m->io, &m->report.io_task);
}

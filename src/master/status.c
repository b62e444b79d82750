#include "master/status.h"

#include <math.h>

#include "base/json.h"
#include "job/job_dir.h"
#include "job/parent.h"
#include "master/task_kinds.h"
#include "monitor/stall_diagnosis.h"
#include "storage/outage.h"

/* The status lists every worker, so a large job writes it less often. */
enum { WRITE_US = 100000, WRITE_US_PER_WORKER = 1000, IDLE_WRITE_US = 1000000 };
/* A bucket gets it this often, or sooner if something has happened. */
enum { BUCKET_WRITE_US = 5000000, BUCKET_NEWS_US = 2000000 };
enum { STALL_US = 10000000 };

static double seconds(uint64_t us) { return (double)us / 1e6; }

/* Under all-reduce, the servers that a recovery waits for come with the workers. */
static bool lacks_hosts(const kl_master_view *v) {
    const kl_members *members = &v->ctx->members;
    if (v->phase != KL_GATHERING || !v->placer->uses_hosted) return false;
    bool has_no_server = !v->placer->uses_dedicated && !kl_placer_can_place(v->placer);
    return kl_members_count_workers(members) < KL_MAX(kl_members_workers_needed(members), has_no_server);
}

static bool is_paused(const kl_master_view *v) {
    const kl_context *ctx = v->ctx;
    bool trains = v->phase == KL_VERIFYING || (v->phase == KL_LEASING && ctx->step->plan.work == KL_TRAIN);
    if (!trains && v->phase != KL_UPDATING && !lacks_hosts(v)) return false;
    uint32_t workers = kl_members_count_workers(&ctx->members);
    bool is_scaled_to_zero = !ctx->control.record.workers && ctx->config.policy.workers;
    return workers < kl_members_workers_needed(&ctx->members) || (!workers && is_scaled_to_zero);
}

typedef struct {
    kl_wait_reason reason;
    kl_path text;
} waiting;

static waiting wait_for_worker(const kl_context *ctx, const kl_member *worker, const char *purpose) {
    bool is_idle = worker->usage.memory_bytes && worker->usage.cores < KL_IDLE_CORES;
    /* A worker that waits for its compilers looks idle. */
    bool is_new = ctx->step->plan.work == KL_TRAIN &&
                  (worker->tally == SIZE_MAX || !ctx->log.tallies.at[worker->tally].slots);
    kl_wait_reason reason = is_idle ? KL_WAIT_IDLE_WORKER : KL_WAIT_BUSY_WORKER;
    return (waiting){is_new ? KL_WAIT_NEW_WORKER : reason,
                     kl_path_of("%s, %s", kl_members_name(&ctx->members, worker).text, purpose)};
}

static waiting wait_for_checks(const kl_master_view *v) {
    const kl_check *checks = v->verifier->checks.at;
    for (size_t c = 0; c < v->verifier->checks.count; c++)
        if (checks[c].asked) return wait_for_worker(v->ctx, checks[c].asked, "to verify a gradient");
    for (size_t c = 0; c < v->verifier->checks.count; c++)
        if (checks[c].vote_count == 2 && !checks[c].confirmed)
            return (waiting){
                KL_WAIT_MORE_WORKERS,
                kl_path_of("workers to join: a third must decide between %u and %u, whose gradients differ",
                           checks[c].votes[0].pid, checks[c].votes[1].pid)};
    return (waiting){KL_WAIT_FREE_WORKER, {"a worker to be free, to verify a gradient"}};
}

static waiting wait_for_leases(const kl_master_view *v) {
    const kl_step *step = v->ctx->step;
    for (size_t g = 0; g < step->granted.count; g++)
        if (step->granted.at[g].worker)
            return wait_for_worker(v->ctx, step->granted.at[g].worker,
                                   kl_task_kinds[step->plan.work].purpose);
    if (v->ctx->members.workers.count && v->scheduler->started)
        return (waiting){KL_WAIT_FREE_WORKER, {"a worker to be free"}};
    return (waiting){KL_WAIT_MORE_WORKERS, {"workers to join"}};
}

static waiting wait_for_updaters(const kl_master_view *v) {
    const kl_member *worker = kl_updaters_awaited(v->updaters);
    if (!worker) return (waiting){KL_WAIT_MORE_WORKERS, {"workers to join"}};
    bool runs_call = worker->id == v->updaters->runner, loads = worker->updater.state == KL_UPDATER_LOADING;
    return wait_for_worker(v->ctx, worker,
                           runs_call ? "for job.once"
                           : loads   ? "to load a snapshot"
                                     : "for its update");
}

static waiting wait_for_members(const kl_master_view *v) {
    bool hosted = !v->placer->uses_dedicated;
    if (lacks_hosts(v)) return (waiting){KL_WAIT_MORE_WORKERS, {"workers to join"}};
    if (!v->ctx->spec) return (waiting){KL_WAIT_DECLARATION, {"a worker to declare the job"}};
    return (waiting){KL_WAIT_MORE_SERVERS,
                     kl_path_of("servers to join (%u of %u are here)",
                                kl_members_count_servers(&v->ctx->members, hosted),
                                KL_MAX(kl_placer_servers_wanted(v->placer, hosted), 1))};
}

static waiting wait_for_server(const kl_master_view *v, const kl_member *server) {
    bool loads = v->phase == KL_INSTALLING || v->phase == KL_MOVING;
    const char *task = loads ? "load its partitions" : server->owes ? "answer" : "write its checkpoint";
    return (waiting){loads || !server->owes ? KL_WAIT_SERVER_DISK : KL_WAIT_SERVER_ANSWER,
                     kl_path_of("%s, to %s", kl_members_name(&v->ctx->members, server).text, task)};
}

static waiting waiting_for(const kl_master_view *v) {
    const kl_members *members = &v->ctx->members;
    uint32_t needed = kl_members_workers_needed(members);
    if (is_paused(v))
        return (waiting){
            KL_WAIT_MORE_WORKERS,
            kl_path_of("workers to join (%u are here, and %s needs %u)", kl_members_count_workers(members),
                       needed && needed == v->ctx->config.policy.min_workers ? "--min-workers" : "the job",
                       KL_MAX(needed, 1))};
    bool needs_servers = v->phase < KL_EXPORTING && v->phase != KL_LEASING && v->phase != KL_VERIFYING;
    for (size_t i = 0; needs_servers && i < members->servers.count; i++) {
        const kl_member *server = members->servers.at[i];
        if (server->owes || server->saving || (server->copying && v->phase == KL_MOVING))
            return wait_for_server(v, server);
    }
    switch (v->phase) {
    case KL_GATHERING: return wait_for_members(v);
    case KL_UPDATING: return wait_for_updaters(v);
    case KL_LEASING: return kl_scheduler_is_covered(v->scheduler) ? wait_for_updaters(v) : wait_for_leases(v);
    case KL_VERIFYING: return wait_for_checks(v);
    case KL_RECORDING:
        return (waiting){KL_WAIT_DISK, kl_path_of("the disk, for the figures of %s %u%s%s",
                                                  kl_epoch_records_unit(v->epochs), v->epochs->writing,
                                                  v->epochs->retry_us ? ": " : "",
                                                  v->epochs->retry_us ? v->epochs->fault.text : "")};
    case KL_EXPORTING: return (waiting){KL_WAIT_MODEL_FILE, {"the model file to be written"}};
    case KL_OVER: return (waiting){KL_WAIT_NOTHING, {"nothing"}};
    default:
        return (waiting){KL_WAIT_DISK, kl_path_of("the disk%s%s", *v->checkpointer->fault ? ": " : "",
                                                  v->checkpointer->fault)};
    }
}

static json_t *describe_process(const char *role, uint32_t pid, const char *host, kl_usage usage) {
    json_t *json = json_pack("{ss sI so}", "role", role, "pid", (json_int_t)pid, "host", kl_json_text(host));
    if (!usage.memory_bytes) return json;
    json_object_set_new(json, "cpu", kl_json_real(round(usage.cores * 1000) / 1000));
    json_object_set_new(json, "memory_bytes", json_integer((json_int_t)usage.memory_bytes));
    return json;
}

static json_t *describe_member(const kl_context *ctx, const kl_member *member) {
    json_t *json = describe_process(kl_role_name(member->role), member->pid, member->host, member->usage);
    if (member->leaving) json_object_set_new(json, "leaving", json_true());
    if (member->hung_us) json_object_set_new(json, "hung", json_true());
    if (member->launch) json_object_set_new(json, "launch", kl_json_id(member->launch));
    if (member->excluded_us) json_object_set_new(json, "too_slow", json_true());
    if (member->role == KL_WORKER) {
        uint64_t slots = member->tally == SIZE_MAX ? 0 : ctx->log.tallies.at[member->tally].slots;
        json_object_set_new(json, "slots", json_integer((json_int_t)slots));
        for (size_t i = 0; i < ctx->members.servers.count; i++)
            if (ctx->members.servers.at[i]->host_worker == member->id)
                json_object_set_new(json, "partitions", json_integer(ctx->members.servers.at[i]->partitions));
        return json;
    }
    json_object_set_new(json, "address", kl_json_text(member->address));
    json_object_set_new(json, "partitions", json_integer(member->partitions));
    return json;
}

/* A server that runs inside a worker is shown as part of that worker, unless the worker has gone. */
static json_t *list_processes(const kl_master_view *v) {
    const kl_context *ctx = v->ctx;
    const kl_members *members = &ctx->members;
    json_t *list = json_array();
    if (v->phase == KL_OVER) return list;
    json_array_append_new(list,
                          describe_process("master", ctx->config.pid, ctx->config.host, v->process->usage));
    for (size_t i = 0; i < members->standbys.count; i++)
        json_array_append_new(list, describe_process("standby", members->standbys.at[i].pid,
                                                     members->standbys.at[i].host, (kl_usage){0}));
    for (size_t i = 0; i < members->servers.count; i++)
        if (!members->servers.at[i]->host_worker ||
            !kl_members_find(members, members->servers.at[i]->host_worker))
            json_array_append_new(list, describe_member(ctx, members->servers.at[i]));
    for (size_t i = 0; i < members->workers.count; i++)
        json_array_append_new(list, describe_member(ctx, members->workers.at[i]));
    return list;
}

static json_t *describe_times(kl_times times, uint64_t step_us) {
    uint64_t known_us = KL_MIN(times.pull + times.compute + times.push, step_us);
    return json_pack("{sf sf sf sf}", "pull", seconds(times.pull), "compute", seconds(times.compute), "push",
                     seconds(times.push), "rest", seconds(step_us - known_us));
}

static json_t *describe_master(const kl_context *ctx) {
    json_t *json = kl_control_master_to_json(&ctx->control.record);
    json_object_set_new(json, "reported_us", json_integer((json_int_t)ctx->io->wall_us));
    json_object_update_new(json, kl_run_log_for_successor(&ctx->log));
    return json;
}

/* Adds the fields that the status and the result share. It takes `json`. */
static json_t *with_totals(const kl_master_view *v, json_t *json) {
    const kl_context *ctx = v->ctx;
    const kl_train_stats *stats = &ctx->commit->train_stats;
    kl_adaptive_batch_describe(v->batch, json);
    kl_early_stopping_describe(ctx, json);
    if (ctx->spec && ctx->spec->job.evaluate_every)
        json_object_set_new(json, "period",
                            json_integer(kl_sampler_period_of(&ctx->spec->job, ctx->log.step)));
    json_object_update_new(json, json_pack("{sI sf sI}", "samples", (json_int_t)ctx->log.samples,
                                           "train_seconds", seconds(stats->train_us), "skipped_steps",
                                           (json_int_t)stats->skipped_steps));
    if (!kl_run_log_describe(&ctx->log, json)) {
        json_decref(json);
        return NULL;
    }
    if (ctx->spec && ctx->spec->job.async)
        json_object_set_new(json, "max_staleness", json_integer(stats->stalest));
    if (ctx->config.policy.verify > 0)
        json_object_update_new(json,
                               json_pack("{sI so}", "verified_slots", (json_int_t)ctx->log.verified_slots,
                                         "faulty_workers", kl_control_faulty_to_json(&ctx->control.record)));
    return json;
}

/* How long the job has stood still, if that is unusually long, and otherwise 0. */
static uint64_t stalled_us(const kl_master_view *v) {
    const kl_step *step = v->ctx->step;
    uint64_t still_us = v->ctx->io->now_us - KL_MAX(step->since_us, v->recovery->since_us);
    return still_us >= KL_MAX(STALL_US, 10 * step->slot_us * step->slot_count) ? still_us : 0;
}

static void add_optional_fields(const kl_master_view *v, json_t *status) {
    const kl_run_log *log = &v->ctx->log;
    if (v->autoscaler->speedup)
        json_object_set_new(status, "speedup", json_deep_copy(v->autoscaler->speedup));
    if (log->pace.step_us)
        json_object_set_new(status, "times", describe_times(log->pace.times, log->pace.step_us));
    if (stalled_us(v)) json_object_set_new(status, "stalled_seconds", json_real(seconds(stalled_us(v))));
    if (v->phase != KL_OVER && (stalled_us(v) || is_paused(v)))
        json_object_set_new(status, "advice", json_string(kl_wait_advice(waiting_for(v).reason)));
    if (v->process->url) json_object_set_new(status, "url", kl_json_text(v->process->url));
    if (*v->ctx->checkpoint->name.text)
        json_object_set_new(status, "checkpoint_step", json_integer(v->ctx->checkpoint->step));
    else if (log->saved_step >= 0 && !v->recovery->saw_damage)
        json_object_set_new(status, "checkpoint_step", json_integer(log->saved_step));
    kl_error outage;
    if (kl_outage_describe(&outage)) json_object_set_new(status, "storage_error", kl_json_text(outage.text));
    if (*v->checkpointer->fault)
        json_object_set_new(status, "checkpoint_error", kl_json_text(v->checkpointer->fault));
    if (v->end->fate == KL_MASTER_FAILED)
        json_object_set_new(status, "error", kl_json_text(v->end->err.text));
    kl_poison_describe(v->scheduler->poison, status);
}

json_t *kl_describe_status(const kl_master_view *v) {
    const kl_context *ctx = v->ctx;
    const kl_control *record = &ctx->control.record;
    const kl_job *job = ctx->spec ? &ctx->spec->job : NULL;
    json_int_t step = KL_MAX(ctx->log.step, 0);
    json_t *status = with_totals(
        v, json_pack("{ss sI sI sI sI so sf so sn so so}", "state",
                     is_paused(v) ? "paused" : kl_run_state_name(record->state), "step", step, "total_steps",
                     job ? (json_int_t)kl_sampler_commits(job) : 0, "epoch",
                     job ? (json_int_t)kl_sampler_epoch_of(job, step) : 0, "epochs",
                     job ? (json_int_t)job->epochs : 0, "loss",
                     ctx->commit->step > 0 ? kl_json_real(ctx->commit->train_stats.recent_loss) : json_null(),
                     "samples_per_second", ctx->log.pace.samples_per_second, "waiting_for",
                     kl_json_text(waiting_for(v).text.text), "url", "processes", list_processes(v), "master",
                     describe_master(ctx)));
    json_object_update_new(status, json_pack("{so sI sb so ss}", "size",
                                             kl_size_to_json(record->workers, record->servers), "replicas",
                                             (json_int_t)v->recovery->copies, "moving",
                                             v->rebalancer->stage || v->rebalancer->due, "events",
                                             json_deep_copy(ctx->log.events), "strategy",
                                             kl_strategy_name(v->placer->strategy.kind)));
    add_optional_fields(v, status);
    return status;
}

json_t *kl_describe_result(const kl_master_view *v) {
    const kl_commit *commit = v->ctx->commit;
    const kl_train_stats *stats = &commit->train_stats;
    return with_totals(v, json_pack("{ss so* sI sI sn so}", "state", "done", "lineage",
                                    kl_spec_parent(v->ctx->spec) ? kl_spec_lineage(v->ctx->spec) : NULL,
                                    "steps", (json_int_t)commit->step, "epochs",
                                    (json_int_t)kl_sampler_epoch_of(&v->ctx->spec->job, commit->step),
                                    "model_sha256", "loss",
                                    kl_json_real(stats->epoch_loss_sum / (double)stats->epoch_records)));
}

void kl_status_writer_free(kl_status_writer *w) { json_decref(w->status); }

static void run_write(kl_io_task *task, kl_storage *storage) {
    kl_status_writer *w = task->context;
    task->code = kl_storage_put_json(storage, KL_STATUS_FILE, w->status, KL_PUT_REPORT, &task->err);
    w->found_done = w->has_no_workers && kl_job_dir_is_done(storage);
}

/* The gap between two warnings grows with the stall. */
static void warn_if_stalled(kl_status_writer *w, const kl_master_view *v) {
    kl_io *io = w->ctx->io;
    uint64_t still_us = stalled_us(v);
    if (!still_us || io->now_us - w->warned_us < still_us / 2) return;
    w->warned_us = io->now_us;
    waiting wait = waiting_for(v);
    kl_logf(&io->log, "no step for %.0f s: waiting for %s", seconds(still_us), wait.text.text);
    kl_logf(&io->log, "what to do: %s", kl_wait_advice(wait.reason));
}

void kl_status_writer_poll(kl_status_writer *w, const kl_master_view *v) {
    kl_context *ctx = w->ctx;
    warn_if_stalled(w, v);
    bool has_stepped = kl_json_get_integer(w->status, "step") != ctx->log.step;
    bool is_due = ctx->log.changed || ctx->io->now_us >= w->due_us + (has_stepped ? 0 : IDLE_WRITE_US);
    if (w->task.io.busy || !is_due) return;
    size_t workers = ctx->members.workers.count;
    w->has_news |= ctx->log.changed;
    ctx->log.changed = false;
    w->has_no_workers = !workers;
    w->due_us = ctx->io->now_us + KL_MIN(KL_MAX(WRITE_US, workers * WRITE_US_PER_WORKER), IDLE_WRITE_US);
    json_decref(w->status);
    w->status = kl_describe_status(v);
    uint64_t gap_us = !kl_is_bucket_url(ctx->config.folder) ? 0
                      : w->has_news                         ? BUCKET_NEWS_US
                                                            : BUCKET_WRITE_US;
    if (!w->status || ctx->io->now_us - w->written_us < gap_us) return;
    w->written_us = ctx->io->now_us;
    w->has_news = false;
    kl_context_start(ctx, &w->task, run_write, w);
}

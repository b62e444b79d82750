#include "master/auto_strategy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "job/job_dir.h"
#include "placement/plan_json.h"

/* A trial lasts at least TRIAL_US and TRIAL_STEPS. A later one under the same map lasts REVIEW_US. */
enum { TRIAL_US = 700000, TRIAL_STEPS = 4, REVIEW_US = 30000000, WRITE_US = 500000 };

static bool is_auto(const kl_planner *p) { return p->ctx->config.policy.strategy.kind == KL_AUTO; }

static int64_t updates(const kl_planner *p) { return (int64_t)kl_commit_updates(p->ctx->commit); }

void kl_planner_free(kl_planner *p) {
    free(p->keys);
    free(p->trial.keys);
    json_decref(p->writing);
}

void kl_planner_restart(kl_planner *p) {
    size_t tables = KL_MAX(p->ctx->spec->tables.count, 1);
    if (!p->keys) p->keys = calloc(tables, sizeof *p->keys);
    if (!p->trial.keys) p->trial.keys = calloc(tables, sizeof *p->keys);
    kl_context_need(p->ctx, p->keys && p->trial.keys);
    p->trial.since_us = p->trial.due_us = 0;
    p->trial.since_update =
        updates(p) + 1; /* The first step under a map is slow: it opens the connections. */
    p->file_is_stale = true;
}

static void change_strategy(kl_planner *p, kl_strategy_kind kind, const char *reason) {
    if (kind == p->placer->strategy.kind) return;
    kl_run_log_event(&p->ctx->log, KL_ALOUD, "resized", "going over to the strategy %s: %s",
                     kl_strategy_name(kind), reason);
    kl_placer_adopt(p->placer, kind);
    kl_rebalancer_expect_servers(p->rebalancer);
    kl_planner_restart(p);
}

void kl_planner_distrust_hosts(kl_planner *p) {
    if (!is_auto(p)) return;
    p->evidence.step_seconds[KL_ALLREDUCE] = p->evidence.step_seconds[KL_PARALLAX] = INFINITY;
    change_strategy(p, KL_UNEVEN_PS, "the workers cannot reach each other");
}

void kl_planner_note_traffic(kl_planner *p, const kl_message *done) {
    size_t tables = p->ctx->spec->tables.count;
    if (!p->trial.since_us && updates(p) >= KL_MAX(p->trial.since_update, 1)) {
        p->trial.since_us = p->ctx->step->since_us;
        p->trial.since_update = updates(p);
        p->trial.push_us = p->trial.slots = 0;
        memset(p->trial.keys, 0, tables * sizeof *p->trial.keys);
    }
    p->trial.push_us += done->done.times.push;
    p->trial.slots += done->done.trained;
    kl_reader in = kl_reader_of(done->done.keys);
    for (size_t t = 0; t < tables; t++) {
        p->trial.keys[t].looked_up += kl_read_u32(&in);
        p->trial.keys[t].pushed += kl_read_u32(&in);
    }
}

/* Of the dedicated servers it takes as many as the job should have, holders before spares. */
static bool describe_cluster(const kl_planner *p, kl_topology *cluster) {
    const kl_context *ctx = p->ctx;
    const kl_members *members = &ctx->members;
    *cluster = (kl_topology){ctx->spec, p->keys, ctx->config.policy.replicas,
                             kl_placer_servers_are_pinned(p->placer), .pulled = 0};
    bool fits = true;
    for (size_t i = 0; i < members->workers.count; i++)
        if (!members->workers.at[i]->leaving)
            fits &= kl_topology_add(cluster, true, members->workers.at[i]->host, 1);
    for (int spare = 0; spare < 2; spare++) {
        for (size_t i = 0; i < members->servers.count && cluster->servers.count < ctx->control.record.servers;
             i++) {
            const kl_member *server = members->servers.at[i];
            if (!server->host_worker && !server->leaving && (server->position < 0) == spare)
                fits &= kl_topology_add(cluster, false, server->host, 1);
        }
    }
    return fits;
}

/* Only counts are hashed, so that replacing a process keeps the evidence even if its host has another name.
 */
static uint64_t hash_cluster(const kl_topology *cluster, uint32_t stride) {
    uint64_t counts[] = {cluster->links.count, cluster->workers.count, cluster->servers.count, stride};
    return kl_hash(counts, sizeof counts, 0);
}

static void end_trial(kl_planner *p, kl_topology *cluster) {
    const kl_context *ctx = p->ctx;
    const kl_job *job = &ctx->spec->job;
    uint64_t hash = hash_cluster(cluster, ctx->step->usual_stride);
    if (p->cluster_hash != hash) p->evidence = (kl_cost_measurements){0};
    p->cluster_hash = hash;
    double computed_steps = (double)p->trial.slots / job->slots;
    for (size_t t = 0; t < ctx->spec->tables.count; t++)
        p->keys[t] = (kl_table_keys){p->trial.keys[t].looked_up / computed_steps,
                                     p->trial.keys[t].pushed / computed_steps};
    p->evidence.model_bytes = 0;
    for (size_t e = 0; e < ctx->checkpoint->extents.count; e++)
        if (ctx->checkpoint->extents.at[e].whole)
            p->evidence.model_bytes += ctx->checkpoint->extents.at[e].size_bytes;
    double steps = (double)(updates(p) - p->trial.since_update) / (job->async ? job->slots : 1);
    double pushes = computed_steps * (double)KL_MAX(KL_MIN(cluster->workers.count, job->slots), 1);
    kl_traffic_count(cluster, ctx->map);
    kl_cost_measurements_add(&p->evidence, cluster, p->placer->strategy.kind,
                             (double)(ctx->step->since_us - p->trial.since_us + 1) / 1e6 / steps,
                             (double)p->trial.push_us / 1e6 / pushes);
    kl_planner_restart(p);
    p->trial.due_us = ctx->io->now_us + REVIEW_US;
}

/* A failure is ignored, since the next checkpoint reports a disk that fails. */
static void run_write(kl_io_task *task, kl_storage *storage) {
    const kl_planner *p = task->context;
    kl_storage_put_json(storage, KL_PLAN_FILE, p->writing, KL_PUT_REPORT, &task->err);
}

static void write_plan(kl_planner *p, kl_topology *cluster) {
    p->file_is_stale = false;
    p->written_us = p->ctx->io->now_us;
    json_decref(p->writing);
    p->writing = kl_plan_describe(cluster, p->ctx->map, &p->placer->strategy, &p->evidence,
                                  is_auto(p) ? &p->choice : NULL);
    if (p->writing) kl_context_start(p->ctx, &p->task, run_write, p);
}

static bool trial_is_long_enough(const kl_planner *p, bool ending) {
    const kl_context *ctx = p->ctx;
    int64_t steps = (updates(p) - p->trial.since_update) / (ctx->spec->job.async ? ctx->spec->job.slots : 1);
    if (!p->trial.since_us || !p->trial.slots || steps < 1) return false;
    if (ending) return !p->trial.due_us;
    return steps >= TRIAL_STEPS && ctx->step->since_us - p->trial.since_us >= TRIAL_US &&
           ctx->io->now_us >= p->trial.due_us;
}

void kl_planner_poll(kl_planner *p, bool ending) {
    if (!ending && (p->rebalancer->stage || p->rebalancer->due)) return; /* The map is about to change. */
    bool measures = trial_is_long_enough(p, ending);
    bool may_write =
        !p->task.io.busy && (ending || !p->written_us || p->ctx->io->now_us - p->written_us > WRITE_US);
    if (!measures && !(p->file_is_stale && may_write)) return;
    kl_topology cluster;
    bool fits = describe_cluster(p, &cluster);
    if (fits && measures) end_trial(p, &cluster);
    bool chooses = fits && measures && is_auto(p) && cluster.servers.count && cluster.workers.count;
    if (chooses) fits = kl_choose_strategy(&cluster, &p->evidence, p->placer->strategy.kind, &p->choice);
    if (kl_context_need(p->ctx, fits) && may_write) write_plan(p, &cluster);
    if (fits && chooses && !ending) change_strategy(p, p->choice.kind, p->choice.reason);
    kl_topology_free(&cluster);
}

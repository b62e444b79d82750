/* auto_strategy.c: timing steps under the map in use, letting `auto` choose by that, and publishing the plan.
 */
#include <math.h>
#include <stdio.h>

#include "base/hash.h"
#include "job/job_dir.h"
#include "master/state.h"
#include "placement/plan_json.h"

enum {
    TRIAL_US = 700000, /* a strategy is timed for this long, */
    TRIAL_STEPS = 4,   /* and this many steps */
    REVIEW_US = 30000000,
    WRITE_US = 500000,
};

static bool is_auto(const kl_master *m) { return m->config.policy.strategy.kind == KL_AUTO; }

static int64_t updates(const kl_master *m) { return (int64_t)kl_commit_updates(&m->commit); }

void kl_master_adopt_strategy(kl_master *m, kl_strategy_kind kind) {
    kl_error err;
    m->plan.strategy.kind = kind == KL_AUTO ? KL_UNEVEN_PS : kind;
    snprintf(m->control.record.strategy, sizeof m->control.record.strategy, "%s",
             kl_strategy_name(m->plan.strategy.kind));
    for (int hosted = 0; hosted < 2; hosted++)
        m->plan.uses[hosted] = kl_strategy_uses(&m->plan.strategy, m->spec, hosted);
    while (m->plan.keys.count < m->spec->tables.count)
        if (!kl_master_need(m, kl_list_push(&m->plan.counting, (kl_table_keys){0}) &&
                                   kl_list_push(&m->plan.keys, (kl_table_keys){0})))
            return;
    if (kl_strategy_check(&m->plan.strategy, m->spec, &err)) kl_master_fail(m, err.code, "%s", err.text);
}

static void change_strategy(kl_master *m, kl_strategy_kind kind, const char *reason) {
    if (kind == m->plan.strategy.kind) return;
    kl_master_event(m, "resized", "going over to the strategy %s: %s", kl_strategy_name(kind), reason);
    kl_master_adopt_strategy(m, kind);
    kl_master_servers_changed(m);
    kl_master_restart_measuring(m);
}

void kl_master_distrust_hosts(kl_master *m) {
    if (!is_auto(m)) return;
    m->plan.evidence.step_seconds[KL_ALLREDUCE] = m->plan.evidence.step_seconds[KL_PARALLAX] = INFINITY;
    change_strategy(m, KL_UNEVEN_PS, "the workers cannot reach each other");
}

void kl_master_restart_measuring(kl_master *m) {
    m->plan.since_us = m->plan.due_us = 0;
    m->plan.since_update = updates(m) + 1; /* the first step under a map opens the connections */
    m->plan.stale = true;
}

void kl_master_note_traffic(kl_master *m, const kl_message *done) {
    if (!m->plan.since_us && updates(m) >= KL_MAX(m->plan.since_update, 1)) {
        m->plan.since_us = m->step.since_us;
        m->plan.since_update = updates(m);
        m->plan.push_us = m->plan.slots = 0;
        for (size_t t = 0; t < m->plan.counting.count; t++) m->plan.counting.at[t] = (kl_table_keys){0};
    }
    m->plan.push_us += done->done.times.push;
    m->plan.slots += done->done.trained;
    kl_reader in = kl_reader_of(done->done.keys);
    for (size_t t = 0; t < m->plan.counting.count; t++) {
        m->plan.counting.at[t].looked_up += kl_read_u32(&in);
        m->plan.counting.at[t].pushed += kl_read_u32(&in);
    }
}

static bool survey(const kl_master *m, kl_topology *cluster) {
    const kl_policy *policy = &m->config.policy;
    *cluster =
        (kl_topology){m->spec, m->plan.keys.at, policy->replicas,
                      policy->pins_servers || m->control.record.servers != policy->servers, .pulled = 0};
    bool fits = true;
    for (size_t i = 0; i < m->workers.count; i++)
        if (!m->workers.at[i]->leaving) fits &= kl_cluster_add(cluster, true, m->workers.at[i]->host, 1);
    for (int spare = 0; spare < 2; spare++) { /* holders first */
        for (size_t i = 0; i < m->servers.count && cluster->servers.count < m->control.record.servers; i++) {
            const kl_member *server = m->servers.at[i];
            if (!server->host_worker && !server->leaving && (server->position < 0) == spare)
                fits &= kl_cluster_add(cluster, false, server->host, 1);
        }
    }
    return fits;
}

/* Replacing a process changes nothing that was measured, even where the new one's host has another name. */
static uint64_t shape_of(const kl_master *m, const kl_topology *cluster) {
    uint64_t counts[] = {cluster->links.count, cluster->workers.count, cluster->servers.count,
                         m->batching.stride};
    return kl_hash(counts, sizeof counts, 0);
}

static void count_keys(kl_master *m) {
    double steps = (double)m->plan.slots / m->spec->job.slots;
    for (size_t t = 0; steps > 0 && t < m->plan.keys.count; t++)
        m->plan.keys.at[t] =
            (kl_table_keys){m->plan.counting.at[t].looked_up / steps, m->plan.counting.at[t].pushed / steps};
}

static void take_measure(kl_master *m, kl_topology *cluster) {
    kl_cost_measurements *evidence = &m->plan.evidence;
    const kl_job *job = &m->spec->job;
    if (m->plan.cluster != shape_of(m, cluster)) *evidence = (kl_cost_measurements){0};
    m->plan.cluster = shape_of(m, cluster);
    count_keys(m);
    double steps = (double)(updates(m) - m->plan.since_update) / (job->async ? job->slots : 1);
    double turns =
        (double)m->plan.slots / job->slots * (double)KL_MAX(KL_MIN(cluster->workers.count, job->slots), 1);
    evidence->model_bytes = 0;
    for (size_t e = 0; e < m->save.newest.extents.count; e++)
        if (m->save.newest.extents.at[e].whole)
            evidence->model_bytes += m->save.newest.extents.at[e].size_bytes;
    kl_traffic_count(cluster, &m->map);
    kl_evidence_add(evidence, cluster, m->plan.strategy.kind,
                    (double)(m->step.since_us - m->plan.since_us + 1) / 1e6 / steps,
                    (double)m->plan.push_us / 1e6 / turns);
    kl_master_restart_measuring(m);
    m->plan.due_us = m->io->now_us + REVIEW_US;
}

static void run_write(kl_io_task *io_task, kl_storage *storage) {
    const kl_master *m = io_task->context;
    io_task->code = kl_storage_put_json(storage, KL_PLAN_FILE, m->plan.writing, KL_PUT_REPORT, &io_task->err);
}

static void end_write(kl_io_task *io_task) {
    kl_master_plan(io_task->context); /* a disk that fails is reported by the next checkpoint */
}

static void publish(kl_master *m, kl_topology *cluster) {
    m->plan.stale = false;
    m->plan.written_us = m->io->now_us;
    json_decref(m->plan.writing);
    m->plan.writing = kl_plan_describe(cluster, &m->map, &m->plan.strategy, &m->plan.evidence,
                                       is_auto(m) ? &m->plan.choice : NULL);
    if (!m->plan.writing) return;
    m->plan.io_task = (kl_io_task){.run = run_write, .done = end_write, .context = m};
    m->io->start(m->io, &m->plan.io_task);
}

static bool has_timed_enough(const kl_master *m, bool ending) {
    int64_t steps = (updates(m) - m->plan.since_update) / (m->spec->job.async ? m->spec->job.slots : 1);
    if (!m->plan.since_us || !m->plan.slots || steps < 1) return false;
    if (ending) return !m->plan.due_us;
    return steps >= TRIAL_STEPS && m->step.since_us - m->plan.since_us >= TRIAL_US &&
           m->io->now_us >= m->plan.due_us;
}

void kl_master_plan(kl_master *m) {
    if (kl_master_is_recovering(m) || m->phase == KL_OVER) return;
    bool ending = m->phase >= KL_AWAITING_CHECKPOINT, at_rest = ending || (!m->move.stage && !m->move.due);
    bool measures = at_rest && has_timed_enough(m, ending);
    bool writes = at_rest && !m->plan.io_task.busy &&
                  (ending || !m->plan.written_us || m->io->now_us - m->plan.written_us > WRITE_US);
    if (!measures && !(m->plan.stale && writes)) return;
    kl_topology cluster;
    bool fits = survey(m, &cluster);
    if (fits && measures) take_measure(m, &cluster);
    bool chooses = fits && measures && is_auto(m) && cluster.servers.count && cluster.workers.count;
    if (chooses)
        fits = kl_choose_strategy(&cluster, &m->plan.evidence, m->plan.strategy.kind, &m->plan.choice);
    if (kl_master_need(m, fits) && writes) publish(m, &cluster);
    if (fits && chooses && !ending) change_strategy(m, m->plan.choice.kind, m->plan.choice.reason);
    kl_cluster_free(&cluster);
}

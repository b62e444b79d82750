/* events.c: keeping track of what has happened to the job: events, recoveries, and who did how much. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"
#include "master/state.h"

enum {
    MOST_RECOVERIES = 1000,
    MOST_ALL_WORKER_STATS = 4096,
    MOST_BUILDS = 8,
    MOST_EVENTS = 32,
};

static uint64_t get_us(const json_t *object, const char *key) {
    return (uint64_t)kl_json_get_integer(object, key);
}

KL_PRINTF(4, 0)
static void add_event(kl_master *m, bool logged, const char *kind, const char *fmt, va_list args) {
    char text[sizeof m->end.err.text];
    vsnprintf(text, sizeof text, fmt, args);
    if (logged) kl_logf(&m->io->log, "%s", text);
    json_t *events = m->report.events;
    json_int_t id = kl_json_get_integer(json_array_get(events, json_array_size(events) - 1), "id") + 1;
    id = KL_MAX(id,
                (json_int_t)m->config.self.term << 32); /* the last master may have shown more than it left */
    if (json_array_size(events) >= MOST_EVENTS) json_array_remove(events, 0);
    json_array_append_new(
        events, json_pack("{sI sf ss sI so}", "id", id, "time", (double)m->io->wall_us / 1e6, "kind", kind,
                          "step", (json_int_t)KL_MAX(m->report.step, 0), "text", kl_json_text(text)));
    m->report.due_us = 0;
}

void kl_master_event(kl_master *m, const char *kind, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    add_event(m, true, kind, fmt, args);
    va_end(args);
}

void kl_master_note(kl_master *m, const char *kind, const char *fmt, ...) {
    va_list args;
    va_start(args, fmt);
    add_event(m, false, kind, fmt, args);
    va_end(args);
}

void kl_master_note_loss(kl_master *m, kl_role role) {
    uint64_t since = m->report.committed_wall_us ? m->report.committed_wall_us : m->io->wall_us;
    if (m->report.stalls.count < MOST_RECOVERIES)
        (void)kl_list_push(&m->report.stalls, (kl_stall){role, m->report.step, 0, since});
}

void kl_master_end_stalls(kl_master *m, int64_t passed) {
    for (size_t i = 0; i < m->report.stalls.count;) {
        const kl_stall *stall = &m->report.stalls.at[i];
        if (stall->reached >= passed) {
            i++;
            continue;
        }
        double stall_seconds = (double)(m->io->wall_us - KL_MIN(stall->since_wall_us, m->io->wall_us)) / 1e6;
        kl_master_note(m, "recovered", "recovered from a lost %s in %.2f s, with %lld steps replayed",
                       kl_role_name(stall->role), stall_seconds, (long long)stall->replayed);
        if (json_array_size(m->report.recoveries) == MOST_RECOVERIES)
            json_array_remove(m->report.recoveries, 0);
        json_array_append_new(m->report.recoveries,
                              json_pack("{ss sI sf sI}", "role", kl_role_name(stall->role), "step",
                                        (json_int_t)stall->reached, "stall_seconds", stall_seconds,
                                        "steps_replayed", (json_int_t)stall->replayed));
        kl_list_remove(&m->report.stalls, i);
    }
}

void kl_master_note_commit(kl_master *m) {
    m->report.step = m->commit.step;
    m->report.samples = m->commit.train_stats.samples;
    m->report.committed_wall_us = m->io->wall_us;
    for (size_t g = 0; m->commit.step && g < m->step.granted.count; g++) {
        const kl_granted *granted = &m->step.granted.at[g];
        if (!granted->worker && granted->worker_stats != SIZE_MAX)
            m->report.all_worker_stats.at[granted->worker_stats].slots += granted->attempt.count;
    }
    kl_master_end_stalls(m, m->commit.step);
}

static void note_replay(kl_master *m, int64_t steps) {
    size_t i = m->report.stalls.count;
    while (i && m->report.stalls.at[i - 1].role != KL_PSERVER) i--;
    if (!i) { /* it died while there was no master */
        kl_master_note_loss(m, KL_PSERVER);
        i = m->report.stalls.count;
    }
    if (i) m->report.stalls.at[i - 1].replayed += steps;
}

void kl_master_note_install(kl_master *m, int64_t step_before) {
    int64_t step = KL_MAX(m->commit.step, 0);
    bool was_running = m->settled || m->control.took_over;
    if (m->recovery.mode != KL_KEEP && was_running && step < step_before) {
        kl_logf(&m->io->log, "going back from step %lld to %s %lld", (long long)step_before,
                step ? "the checkpoint of step" : "step", (long long)step);
        note_replay(m, step_before - step);
    } else if (m->recovery.mode == KL_RESTORE && !was_running) {
        kl_logf(&m->io->log, "resuming from the checkpoint of step %lld", (long long)step);
    } else if (m->recovery.mode == KL_EMPTY && !was_running && step_before > 0) {
        kl_logf(&m->io->log, "starting from the beginning: the earlier run left no complete checkpoint");
    }
    for (size_t i = 0; !m->settled && m->recovery.mode == KL_KEEP && i < m->report.stalls.count; i++) {
        kl_stall *stall = &m->report.stalls.at[i]; /* the servers know better than the last status */
        if (stall->role != KL_MASTER || stall->reached >= step) continue;
        stall->reached = step;
        stall->since_wall_us = m->report.committed_wall_us = m->commit.train_stats.wall_us;
    }
    if (!m->report.origin_wall_us && m->recovery.mode == KL_KEEP && step)
        m->report.origin_wall_us = m->commit.train_stats.wall_us - m->commit.train_stats.train_us;
    if (m->recovery.mode != KL_KEEP) m->report.saved_step = -1;
    m->report.step = m->report.paced_step = step;
    m->report.spent = (kl_times){0};
    m->report.samples = m->report.paced_samples = m->commit.train_stats.samples;
    m->report.paced_us = m->io->now_us;
    m->report.due_us = 0;
}

static void note_build(kl_master *m, const char *build) {
    json_t *text = kl_json_text(kl_path_of("%.200s", build).text);
    size_t count = json_array_size(m->report.builds), i = 0;
    while (i < count && !json_equal(json_array_get(m->report.builds, i), text)) i++;
    if (i == count && count < MOST_BUILDS && !json_array_append(m->report.builds, text) && count)
        kl_logf(&m->io->log,
                "warning: one worker is '%s', another '%s': the model's last bits may depend on who computes "
                "what",
                build, json_string_value(json_array_get(m->report.builds, 0)));
    json_decref(text);
}

size_t kl_master_worker_stats(kl_master *m, const kl_hello *hello) {
    note_build(m, hello->build);
    for (size_t i = 0; i < m->report.all_worker_stats.count; i++)
        if (m->report.all_worker_stats.at[i].id == hello->id) return i;
    bool added = m->report.all_worker_stats.count < MOST_ALL_WORKER_STATS &&
                 kl_list_push(&m->report.all_worker_stats, (kl_worker_stats){hello->id, 0, hello->pid});
    return added ? m->report.all_worker_stats.count - 1 : SIZE_MAX;
}

static json_t *copy_array(const json_t *object, const char *key) {
    const json_t *array = json_object_get(object, key);
    return json_is_array(array) ? json_deep_copy(array) : json_array();
}

bool kl_master_recall(kl_master *m, const json_t *status) {
    const json_t *master = json_object_get(status, "master"), *item;
    size_t i;
    bool fits = true;
    m->report.step = kl_json_get_integer(status, "step");
    const json_t *saved = json_object_get(status, "checkpoint_step");
    m->report.saved_step = saved ? json_integer_value(saved) : -1;
    m->report.samples = get_us(status, "samples");
    m->report.builds = copy_array(status, "builds");
    if (!m->control.took_over) status = master = NULL;
    m->report.recoveries = copy_array(status, "recoveries");
    m->report.events = copy_array(status, "events");
    m->report.verified_slots = get_us(status, "verified_slots");
    kl_master_recall_goodput(m, status);
    m->report.origin_wall_us = get_us(master, "origin_us");
    m->report.committed_wall_us = get_us(master, "committed_us");
    json_array_foreach(json_object_get(status, "workers"), i, item) {
        kl_worker_stats worker_stats = {kl_json_get_id(item, "id"), get_us(item, "slots"),
                                        (uint32_t)kl_json_get_integer(item, "pid")};
        fits &= kl_list_push(&m->report.all_worker_stats, worker_stats);
    }
    json_array_foreach(json_object_get(master, "stalls"), i, item) {
        kl_stall stall = {(kl_role)kl_json_get_integer(item, "role"), kl_json_get_integer(item, "reached"),
                          kl_json_get_integer(item, "replayed"), get_us(item, "since_us")};
        fits &= kl_list_push(&m->report.stalls, stall);
    }
    if (m->control.took_over) {
        kl_master_event(m, "lost", "master %u takes over", m->config.pid);
        kl_master_note_loss(m, KL_MASTER);
    }
    return fits && m->report.builds && m->report.recoveries && m->report.events;
}

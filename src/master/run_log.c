#include "master/run_log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"

enum { MOST_RECOVERIES = 1000, MOST_TALLIES = 4096, MOST_BUILDS = 8, MOST_EVENTS = 32 };
enum { FIRST_PACE_US = 100000, PACE_US = 500000, LONGEST_PACE_US = 10000000 };

static uint64_t get_u64(const json_t *object, const char *key) {
    return (uint64_t)kl_json_get_integer(object, key);
}

static json_t *copy_array(const json_t *object, const char *key) {
    const json_t *array = json_object_get(object, key);
    return json_is_array(array) ? json_deep_copy(array) : json_array();
}

bool kl_run_log_open(kl_run_log *log, kl_io *io, const kl_master_config *config, const json_t *status,
                     bool took_over) {
    const json_t *saved = json_object_get(status, "checkpoint_step"), *run = took_over ? status : NULL;
    const json_t *master = json_object_get(run, "master"), *item;
    *log = (kl_run_log){.io = io,
                        .term = config->self.term,
                        .step = kl_json_get_integer(status, "step"),
                        .saved_step = saved ? json_integer_value(saved) : -1,
                        .samples = get_u64(status, "samples"),
                        .builds = copy_array(status, "builds"),
                        .recoveries = copy_array(status, "recoveries"),
                        .events = copy_array(run, "events"),
                        .verified_slots = get_u64(run, "verified_slots"),
                        .origin_wall_us = get_u64(master, "origin_us"),
                        .committed_wall_us = get_u64(master, "committed_us")};
    size_t i;
    bool fits = log->builds && log->recoveries && log->events;
    json_array_foreach(json_object_get(run, "workers"), i, item) {
        kl_worker_tally tally = {kl_json_get_id(item, "id"), get_u64(item, "slots"),
                                 (uint32_t)get_u64(item, "pid")};
        fits &= kl_list_push(&log->tallies, tally);
    }
    json_array_foreach(json_object_get(master, "stalls"), i, item) {
        kl_stall stall = {(kl_role)kl_json_get_integer(item, "role"), kl_json_get_integer(item, "reached"),
                          kl_json_get_integer(item, "replayed"), get_u64(item, "since_us")};
        fits &= kl_list_push(&log->stalls, stall);
    }
    if (took_over) {
        kl_run_log_event(log, KL_ALOUD, "lost", "master %u takes over", config->pid);
        kl_run_log_begin_stall(log, KL_MASTER);
    } else if (!config->supervised && log->step > 0 &&
               strcmp(kl_json_get_text(status, "state"), "done") != 0) {
        /* A master with no standby stops the job when its pod is deleted, so its successor takes nothing
         * over. The job lost a master all the same. */
        log->committed_wall_us = get_u64(json_object_get(status, "master"), "committed_us");
        kl_run_log_begin_stall(log, KL_MASTER);
    }
    return fits;
}

void kl_run_log_free(kl_run_log *log) {
    json_decref(log->events);
    json_decref(log->recoveries);
    json_decref(log->builds);
    free(log->stalls.at);
    free(log->tallies.at);
}

bool kl_run_log_describe(const kl_run_log *log, json_t *json) {
    json_t *workers = json_array();
    for (size_t i = 0; i < log->tallies.count; i++) {
        const kl_worker_tally *tally = &log->tallies.at[i];
        json_array_append_new(workers, json_pack("{so sI sI}", "id", kl_json_id(tally->id), "pid",
                                                 (json_int_t)tally->pid, "slots", (json_int_t)tally->slots));
    }
    return !json_object_update_new(json,
                                   json_pack("{so so so}", "recoveries", json_deep_copy(log->recoveries),
                                             "workers", workers, "builds", json_deep_copy(log->builds)));
}

json_t *kl_run_log_for_successor(const kl_run_log *log) {
    json_t *stalls = json_array();
    for (size_t i = 0; i < log->stalls.count; i++) {
        const kl_stall *stall = &log->stalls.at[i];
        json_array_append_new(stalls,
                              json_pack("{si sI sI sI}", "role", (int)stall->role, "reached",
                                        (json_int_t)stall->reached, "replayed", (json_int_t)stall->replayed,
                                        "since_us", (json_int_t)stall->since_wall_us));
    }
    return json_pack("{sI sI so}", "origin_us", (json_int_t)log->origin_wall_us, "committed_us",
                     (json_int_t)log->committed_wall_us, "stalls", stalls);
}

void kl_run_log_event(kl_run_log *log, kl_loudness loudness, const char *kind, const char *fmt, ...) {
    char text[sizeof((kl_error){0}).text];
    va_list args;
    va_start(args, fmt);
    vsnprintf(text, sizeof text, fmt, args);
    va_end(args);
    if (loudness == KL_ALOUD) kl_logf(&log->io->log, "%s", text);
    /* Ids rise with the term, because the last master may have shown events that it never stored. */
    size_t count = json_array_size(log->events);
    json_int_t id = kl_json_get_integer(json_array_get(log->events, count - 1), "id") + 1;
    id = KL_MAX(id, (json_int_t)log->term << 32);
    if (count >= MOST_EVENTS) json_array_remove(log->events, 0);
    json_array_append_new(
        log->events, json_pack("{sI sf ss sI so}", "id", id, "time", (double)log->io->wall_us / 1e6, "kind",
                               kind, "step", (json_int_t)KL_MAX(log->step, 0), "text", kl_json_text(text)));
    log->changed = true;
}

static void note_build(kl_run_log *log, const char *build) {
    json_t *text = kl_json_text(kl_path_of("%.200s", build).text);
    size_t count = json_array_size(log->builds), i = 0;
    while (i < count && !json_equal(json_array_get(log->builds, i), text)) i++;
    if (i == count && count < MOST_BUILDS && !json_array_append(log->builds, text) && count)
        kl_logf(&log->io->log,
                "warning: one worker is '%s', another '%s': the model's last bits may depend on who computes "
                "what",
                build, json_string_value(json_array_get(log->builds, 0)));
    json_decref(text);
}

size_t kl_run_log_add_worker(kl_run_log *log, const kl_hello *hello) {
    note_build(log, hello->build);
    for (size_t i = 0; i < log->tallies.count; i++)
        if (log->tallies.at[i].id == hello->id) return i;
    bool added = log->tallies.count < MOST_TALLIES &&
                 kl_list_push(&log->tallies, (kl_worker_tally){.id = hello->id, .pid = hello->pid});
    return added ? log->tallies.count - 1 : SIZE_MAX;
}

void kl_run_log_begin_stall(kl_run_log *log, kl_role lost) {
    uint64_t since_wall_us = log->committed_wall_us ? log->committed_wall_us : log->io->wall_us;
    if (log->stalls.count < MOST_RECOVERIES)
        (void)kl_list_push(&log->stalls, (kl_stall){lost, log->step, 0, since_wall_us});
}

void kl_run_log_end_stalls(kl_run_log *log, int64_t passed) {
    for (size_t i = 0; i < log->stalls.count;) {
        const kl_stall *stall = &log->stalls.at[i];
        if (stall->reached >= passed) {
            i++;
            continue;
        }
        double seconds = (double)(log->io->wall_us - KL_MIN(stall->since_wall_us, log->io->wall_us)) / 1e6;
        kl_run_log_event(log, KL_QUIETLY, "recovered",
                         "recovered from a lost %s in %.2f s, with %lld steps replayed",
                         kl_role_name(stall->role), seconds, (long long)stall->replayed);
        if (json_array_size(log->recoveries) == MOST_RECOVERIES) json_array_remove(log->recoveries, 0);
        json_array_append_new(log->recoveries,
                              json_pack("{ss sI sf sI}", "role", kl_role_name(stall->role), "step",
                                        (json_int_t)stall->reached, "stall_seconds", seconds,
                                        "steps_replayed", (json_int_t)stall->replayed));
        kl_list_remove(&log->stalls, i);
    }
}

/* Replayed steps count against the last server that was lost. If none was seen to be, it died while the job
 * had no master. */
static void note_replay(kl_run_log *log, int64_t steps) {
    size_t i = log->stalls.count;
    while (i && log->stalls.at[i - 1].role != KL_PSERVER) i--;
    if (!i) {
        kl_run_log_begin_stall(log, KL_PSERVER);
        i = log->stalls.count;
    }
    if (i) log->stalls.at[i - 1].replayed += steps;
}

static void restart_pace(kl_run_log *log) {
    log->pace.since_us = log->io->now_us;
    log->pace.since_step = log->step;
    log->pace.since_samples = log->samples;
    log->pace.spent = (kl_times){0};
}

void kl_run_log_note_install(kl_run_log *log, const kl_commit *commit, kl_install_mode mode, bool is_first,
                             bool took_over) {
    const kl_log *out = &log->io->log;
    int64_t step = KL_MAX(commit->step, 0);
    bool was_running = !is_first || took_over;
    bool replays = mode != KL_KEEP && step < log->step;
    if (replays) note_replay(log, log->step - step);
    if (replays && was_running) {
        kl_logf(out, "going back from step %lld to %s %lld", (long long)log->step,
                step ? "the checkpoint of step" : "step", (long long)step);
    } else if (mode == KL_RESTORE && !was_running) {
        kl_logf(out, "resuming from the checkpoint of step %lld", (long long)step);
    } else if (mode == KL_EMPTY && !was_running && log->step > 0) {
        kl_logf(out, "starting from the beginning: the earlier run left no complete checkpoint");
    }
    /* The last master may have committed steps after its last status, so its stall began later. */
    for (size_t i = 0; is_first && mode == KL_KEEP && i < log->stalls.count; i++) {
        kl_stall *stall = &log->stalls.at[i];
        if (stall->role != KL_MASTER || stall->reached >= step) continue;
        stall->reached = step;
        stall->since_wall_us = log->committed_wall_us = commit->train_stats.wall_us;
    }
    if (!log->origin_wall_us && mode == KL_KEEP && step)
        log->origin_wall_us = commit->train_stats.wall_us - commit->train_stats.train_us;
    if (mode != KL_KEEP) log->saved_step = -1;
    log->step = step;
    log->samples = commit->train_stats.samples;
    log->changed = true;
    restart_pace(log);
}

void kl_run_log_note_times(kl_run_log *log, kl_times times) {
    log->pace.spent.pull += times.pull;
    log->pace.spent.compute += times.compute;
    log->pace.spent.push += times.push;
}

void kl_run_log_note_commit(kl_run_log *log, const kl_commit *commit, const kl_step *step) {
    log->step = commit->step;
    log->samples = commit->train_stats.samples;
    log->committed_wall_us = log->io->wall_us;
    for (size_t g = 0; commit->step && g < step->granted.count; g++) {
        const kl_granted *granted = &step->granted.at[g];
        if (!granted->worker && granted->tally != SIZE_MAX)
            log->tallies.at[granted->tally].slots += granted->attempt.count;
    }
    kl_run_log_end_stalls(log, commit->step);
}

void kl_run_log_update_pace(kl_run_log *log, uint64_t workers_per_step) {
    uint64_t span_us = log->io->now_us - log->pace.since_us, samples = log->samples - log->pace.since_samples;
    if (span_us < (log->pace.samples_per_second > 0 ? PACE_US : FIRST_PACE_US)) return;
    if (!samples && span_us < LONGEST_PACE_US) return; /* A long step must not read as a standstill. */
    log->pace.samples_per_second = (double)samples / ((double)span_us / 1e6);
    uint64_t steps = (uint64_t)(log->step - log->pace.since_step), turns = steps * workers_per_step;
    const kl_times *spent = &log->pace.spent;
    if (steps) {
        log->pace.step_us = span_us / steps;
        log->pace.times = (kl_times){spent->pull / turns, spent->compute / turns, spent->push / turns};
    }
    restart_pace(log);
}

#include "supervisor/hung_workers.h"

#include <signal.h>
#include <string.h>

#include "base/json.h"

enum {
    TERMINAL_STAND_INS = 2, /* One worker may have met a prompt that the next will not. */
    ABSENT_TIMEOUTS = 10,
};

static bool is_live_worker(const kl_job_process *proc) {
    return proc->role == KL_WORKER && proc->child.running;
}

static uint64_t hang_ms(const kl_process_set *set) { return KL_HANG_TIMEOUTS * set->plan->timeout_ms; }

static bool has_worker_left(const kl_process_set *set) {
    for (size_t i = 0; i < set->processes.count; i++) {
        const kl_job_process *proc = set->processes.at[i];
        if (proc->role == KL_WORKER && (proc->released || (proc->child.running && !proc->leaving)))
            return true;
    }
    return false;
}

/* Only the foreground group may use the terminal, and each worker has a group of its own. */
kl_code kl_hangs_check_terminal(kl_hangs *hangs, kl_process_set *set, kl_error *err) {
    for (size_t i = 0; i < set->processes.count; i++) {
        kl_job_process *proc = set->processes.at[i];
        int number = is_live_worker(proc) && !proc->leaving ? kl_job_process_stop_signal(proc) : 0;
        if (number != SIGTTIN && number != SIGTTOU) continue;
        kl_error_set(
            err, KL_EFAILED, 0,
            "%s was stopped (%s) for using the terminal, as a prompt or a debugger does. Workers have no "
            "terminal: give the answer in a file or an environment variable, or log in beforehand",
            kl_job_process_name(proc).text, number == SIGTTIN ? "SIGTTIN" : "SIGTTOU");
        proc->leaving = true;
        proc->abandoned = ++hangs->terminal_stops > TERMINAL_STAND_INS;
        kl_job_process_signal(proc, SIGKILL, true);
        if (proc->abandoned && !has_worker_left(set)) return err->code;
        kl_logf(&set->plan->log, "%s", err->text);
    }
    return KL_OK;
}

/* A wrapper may hide a worker's launch id from the master, so no worker is named while the master has as many
 * as were started. */
void kl_hangs_name_absent(kl_process_set *set, const json_t *status, uint64_t now_ms) {
    const json_t *process;
    size_t index, joined = 0;
    json_array_foreach(json_object_get(status, "processes"), index, process) joined +=
        !strcmp(kl_json_get_text(process, "role"), "worker");
    if (!joined || joined >= kl_process_set_count_alive(set, KL_WORKER)) return;
    for (size_t i = 0; i < set->processes.count; i++) {
        kl_job_process *proc = set->processes.at[i];
        if (!is_live_worker(proc) || proc->joined || proc->named_absent || now_ms < proc->started_ms)
            continue;
        if (now_ms - proc->started_ms < ABSENT_TIMEOUTS * set->plan->timeout_ms) continue;
        proc->named_absent = true;
        kl_logf(
            &set->plan->log,
            "%s has not joined after %.0f s, and the job goes on without it: unless it is still loading its "
            "libraries or data, read its output",
            kl_job_process_name(proc).text, (double)(now_ms - proc->started_ms) / 1000);
    }
}

/* A frozen worker would be waited for for ever. One that has finished training gets some time first, since
 * the user may only have paused it. */
static void end_if_frozen(const kl_process_set *set, kl_job_process *proc, uint64_t now_ms) {
    if (!kl_job_process_stop_signal(proc)) {
        proc->frozen_ms = 0;
        return;
    }
    if (!proc->frozen_ms) proc->frozen_ms = now_ms;
    if (proc->child.finished && now_ms - proc->frozen_ms < hang_ms(set)) return;
    if (proc->child.finished)
        kl_logf(&set->plan->log, "%s stays stopped by a signal, so it is ended",
                kl_job_process_name(proc).text);
    kl_job_process_signal(proc, SIGKILL, true);
}

/* Until one worker has got through and exited, a slow one may be the only hope for the rest of the script. */
void kl_hangs_end_leftovers(kl_hangs *hangs, kl_process_set *set, uint64_t now_ms) {
    if (!hangs->done_ms) hangs->done_ms = now_ms;
    for (size_t i = 0; !hangs->released_ms && i < set->processes.count; i++)
        if (set->processes.at[i]->released && set->processes.at[i]->child.finished)
            hangs->released_ms = now_ms;
    bool overdue = hangs->released_ms && now_ms - hangs->released_ms >= hang_ms(set);
    for (size_t i = 0; i < set->processes.count; i++) {
        kl_job_process *proc = set->processes.at[i];
        if (is_live_worker(proc) && !proc->child.finished) {
            proc->overdue = overdue;
            kl_job_process_signal_unless_finished(set, proc, overdue ? SIGKILL : 0);
        }
        end_if_frozen(set, proc, now_ms);
    }
}

/* Under a wrapper that drops $KILTER_LAUNCH, a worker that has finished looks like one that hangs. */
static bool finish_marks_work(const kl_process_set *set) {
    for (size_t i = 0; i < set->processes.count; i++)
        if (set->processes.at[i]->child.finished) return true;
    return set->workers_know_launch;
}

/* A worker that was started after the end is waited for, so a script that hangs each time is started only
 * once more. */
bool kl_hangs_needs_last_worker(const kl_hangs *hangs, const kl_process_set *set, uint64_t now_ms) {
    if (kl_process_set_count_released(set, KL_WORKER)) return false;
    bool overdue = hangs->done_ms && now_ms - hangs->done_ms >= hang_ms(set) && finish_marks_work(set);
    for (size_t i = 0; i < set->processes.count; i++) {
        const kl_job_process *proc = set->processes.at[i];
        if (is_live_worker(proc) && (proc->child.finished || proc->is_last_worker || !overdue)) return false;
    }
    return true;
}

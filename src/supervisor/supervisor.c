#include "supervisor/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/json.h"
#include "job/job_dir.h"
#include "job/local_folder.h"
#include "storage/outage.h"
#include "supervisor/hung_workers.h"
#include "supervisor/job_status.h"
#include "supervisor/process_set.h"
#include "supervisor/status_poller.h"

enum {
    LOOK_MS = 100,
    /* The checks slow down to this once no new step has come for REST_AFTER_MS. */
    RESTING_LOOK_MS = 750,
    REST_AFTER_MS = 2000,
    ANSWER_MS = 500,
    SILENCE_MS = 10000,
    /* The job fails after this many crashes with no new step, beyond two for each worker. */
    SPARE_CRASHES = 10,
    SPARE_FALSE_STARTS = 8,        /* The same limit for workers that die before they join. */
    CHAOS_KILLS_BEFORE_PAUSE = 12, /* Chaos holds off after this many kills with no new step. */
    KILLS_BEFORE_WARNING = 24,     /* The log warns after this many kills by others with no new step. */
    KILLS_BEFORE_FAILURE = 200,    /* The job fails after this many. */
    REPEAT_MS = 250, /* A signal this soon after the first is taken for the same one, passed on twice. */
    MASTER_START_MS = 3000,
    /* A bucket is checked this often while a master answers, and while none does. */
    BUCKET_CHECK_MS = 10000,
    MASTERLESS_CHECK_MS = 500,
};

typedef struct {
    const kl_supervision *plan;
    kl_supervised *out;
    kl_process_set set;
    kl_hangs hangs;
    KL_LIST(struct pollfd) polled;

    bool done, stopping; /* The model has been written; the master has to stop. */
    bool lost_folder;    /* It was deleted, or holds another job: nothing more is read or written there. */
    uint64_t stopping_ms;
    kl_error failure;
    kl_child *culprit;

    kl_storage
        polled_storage; /* The periodic checks use this, so that an outage does not hold up the loop. */
    uint64_t checked_ms;
    kl_status_poller poller;
    int64_t best_step;
    uint32_t crashes, kills, chaos_kills; /* These count since the job last passed `best_step`. */
    uint32_t false_starts;                /* This also starts again whenever another worker joins. */
    size_t workers_joined;
    uint64_t look_ms, chaos_ms, stepped_ms;
    bool silence_noted;
    kl_rng rng;
} supervisor;

static int wake_pipe[2];
static volatile sig_atomic_t stop_signal, stop_at_once;

/* SIGPIPE only wakes the loop: the job goes on, and can still be saved, when whoever read its output has
 * gone. */
static void on_signal(int number) {
    static uint64_t first_ms;
    int saved = errno;
    if (number == SIGINT && stop_signal && kl_now_ms() - first_ms > REPEAT_MS) stop_at_once = true;
    if (stop_at_once) kl_outage_stop_waiting();
    if (number != SIGCHLD && number != SIGPIPE && !stop_signal) {
        first_ms = kl_now_ms();
        stop_signal = number;
    }
    /* A failure does no harm, since a full pipe wakes the loop as well. */
    if (write(wake_pipe[1], "", 1) < 0) errno = saved;
}

static kl_code catch_signals(kl_error *err) {
    if (pipe2(wake_pipe, O_CLOEXEC | O_NONBLOCK)) return kl_fail(err, KL_EIO, errno, "make a pipe");
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_NOCLDSTOP}, hangup;
    sigfillset(&action.sa_mask);
    sigaction(SIGCHLD, &action, NULL);
    sigaction(SIGPIPE, &action, NULL);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN)
        /* Under nohup, SIGHUP stays ignored. */
        sigaction(SIGHUP, &action, NULL);
    kl_process_adopt_orphans();
    return KL_OK;
}

static void continue_frozen(const supervisor *s) {
    for (size_t i = 0; i < s->set.processes.count; i++)
        if (kl_job_process_stop_signal(s->set.processes.at[i]))
            kl_job_process_signal(s->set.processes.at[i], SIGCONT, true);
}

/* The master writes a checkpoint and exits; the rest are killed after that. */
static void stop(supervisor *s) {
    if (s->stopping) return;
    s->stopping = true;
    s->stopping_ms = kl_now_ms();
    s->look_ms = 0;
    continue_frozen(s);
}

/* A master that has only just replaced another must first be leading, or it would have nothing to save.
 * Standbys are killed, so that none takes over from the master that stops. */
static void tell_masters_to_stop(supervisor *s, uint64_t now_ms) {
    if (!s->stopping) return;
    bool is_stale = kl_status_poller_has_new_master(&s->poller);
    const json_t *first = json_array_get(json_object_get(s->poller.status, "processes"), 0);
    const kl_job_process *leader =
        is_stale ? NULL : kl_process_set_find(&s->set, kl_json_get_integer(first, "pid"));
    if (!leader && (is_stale || s->set.restarts[KL_MASTER]) && !s->done &&
        now_ms - s->stopping_ms < MASTER_START_MS)
        return;
    for (size_t i = 0; i < s->set.processes.count; i++) {
        kl_job_process *p = s->set.processes.at[i];
        if (p->role != KL_MASTER || !p->child.pid || p->told_to_stop) continue;
        p->told_to_stop = true;
        p->leaving = leader && p != leader;
        kill(p->child.pid, p->leaving ? SIGKILL : SIGINT);
    }
}

static void fail(supervisor *s, kl_child *culprit, const kl_error *cause) {
    if (s->stopping) return;
    s->failure = *cause;
    s->culprit = culprit;
    stop(s);
}

static void check_folder(supervisor *s, kl_storage *storage) {
    kl_error err;
    if (s->lost_folder || s->done) return;
    bool done = kl_job_dir_is_done(storage);
    s->lost_folder = kl_job_lock_check(s->plan->lock, storage->url.text, &err) ||
                     kl_job_dir_check_id(storage, s->plan->job_id, &err) == KL_EFAILED;
    s->checked_ms = kl_now_ms();
    s->done = done && !s->lost_folder;
    if (!s->lost_folder) return;
    stop(s);
    s->failure = err;
}

/* Once the job is done, only a user's worker has something left to do, and it is enough that one does it. */
static void fill_processes(supervisor *s) {
    kl_error err;
    s->set.job_is_done = s->done;
    bool needs_last_worker = !s->plan->own_workers && s->plan->counts[KL_WORKER] &&
                             kl_hangs_needs_last_worker(&s->hangs, &s->set, kl_now_ms());
    if (s->stopping || (s->done && !needs_last_worker)) return;
    if (s->plan->hosts && !s->set.host_pool.is_assembled) return;
    if (s->done ? kl_process_set_start(&s->set, KL_WORKER, &err) : kl_process_set_fill(&s->set, &err))
        fail(s, NULL, &err);
}

static void tend_hosts(supervisor *s) {
    kl_error err;
    if (!s->plan->hosts) return;
    /* No master is started until the hosts are up, so this time is no silence. */
    if (!s->set.host_pool.is_assembled) s->poller.heard_ms = kl_now_ms();
    if (kl_host_pool_tend(&s->set.host_pool, &err)) fail(s, NULL, &err);
    if (s->set.refusal.code) fail(s, NULL, &s->set.refusal);
}

/* Returns the signal that ended a process, or 0. A shell in between turns a signal into the exit status 128 +
 * its number. */
static int killing_signal(int status) {
    if (WIFSIGNALED(status)) return WTERMSIG(status);
    return WEXITSTATUS(status) > 128 && WEXITSTATUS(status) < 128 + 32 ? WEXITSTATUS(status) - 128 : 0;
}

static bool is_preemption(int number) {
    return number == SIGKILL || number == SIGTERM || number == SIGINT || number == SIGHUP;
}

static void describe_exit(const kl_job_process *p, int status, const char *more, kl_error *err) {
    int number = killing_signal(status);
    kl_path name = kl_job_process_name(p);
    if (number && (WIFSIGNALED(status) || !is_preemption(number)))
        kl_error_set(err, KL_EFAILED, 0, "%s died of signal %d (%s)%s", name.text, number, strsignal(number),
                     more);
    else
        kl_error_set(err, KL_EFAILED, 0, "%s exited with status %d%s", name.text, WEXITSTATUS(status), more);
}

/* Returns the master's answer, or NULL, and gives the record in which the master was found. Unlike the poller
 * this waits, for up to ANSWER_MS, so it is only for the rare messages that must come before the next act. */
static json_t *ask_master(const supervisor *s, const kl_message *question, kl_control *control) {
    json_t *answer;
    kl_error ignored;
    kl_storage storage = s->polled_storage;
    kl_control_read(&storage, control, &ignored);
    kl_status_ask(&storage, control, question, ANSWER_MS, &answer, &ignored);
    return answer;
}

/* The master cannot tell a worker's crash from its preemption by itself. */
static void tell_master(const supervisor *s, kl_message_type type, const kl_job_process *p) {
    kl_control control;
    if (p->role == KL_WORKER)
        json_decref(ask_master(s, &(kl_message){type, .id = p->child.launch}, &control));
}

static void note_crash(supervisor *s, kl_job_process *p, int status) {
    kl_error cause;
    describe_exit(p, status, "", &cause);
    if (killing_signal(status)) kl_logf(&s->plan->log, "%s", cause.text);
    tell_master(s, KL_CRASHED, p);
    describe_exit(p, status, ", as have others before it, and the job gets no further", &cause);
    if (++s->crashes > SPARE_CRASHES + 2 * s->set.wanted[KL_WORKER]) fail(s, NULL, &cause);
}

/* The master judges the workers that have joined. A death before that counts only if there is a sign that it
 * was no preemption: the program chose its own exit status, or the kernel ran out of memory. */
static void note_false_start(supervisor *s, kl_job_process *p, int status) {
    bool by_kill = killing_signal(status) == SIGKILL;
    if (by_kill ? !kl_job_process_saw_oom_kill(p) : WIFSIGNALED(status)) return;
    size_t joined = json_array_size(json_object_get(s->poller.status, "workers"));
    s->look_ms = 0; /* The next death must be judged by a newer count. */
    s->false_starts = joined == s->workers_joined ? s->false_starts + 1 : 0;
    s->workers_joined = joined;
    if (s->false_starts < SPARE_FALSE_STARTS + 2 * s->set.wanted[KL_WORKER]) return;
    kl_error cause;
    describe_exit(
        p, status,
        kl_path_of(
            " %s, as have others before it: %s", s->done ? "after the job was done" : "before it joined",
            by_kill ? "the kernel reports running out of memory, so use fewer workers or give them more"
                    : "read their output, in the job's logs folder")
            .text,
        &cause);
    fail(s, NULL, &cause);
}

static void note_kill(supervisor *s, kl_job_process *p, int status) {
    kl_error cause;
    if (p->role == KL_WORKER) note_false_start(s, p, status);
    describe_exit(p, status,
                  ", as have many before it, and the job gets no further: is the machine out of memory?",
                  &cause);
    int64_t kills = (int64_t)++s->kills - s->chaos_kills;
    if (kills == KILLS_BEFORE_WARNING) kl_logf(&s->plan->log, "%s", cause.text);
    if (kills >= KILLS_BEFORE_FAILURE) fail(s, NULL, &cause);
}

/* The master is asked first, since it stores a verdict only after it has sent the worker away. */
static bool was_found_faulty(const supervisor *s, const kl_job_process *p) {
    const json_t *last = s->poller.status, *worker;
    bool is_unverified = json_object_get(last, "master") && !json_object_get(last, "faulty_workers");
    if (p->role != KL_WORKER || is_unverified) return false;
    kl_control control;
    json_t *answer = ask_master(s, &(kl_message){.type = KL_QUERY}, &control);
    bool found = false;
    size_t i;
    json_array_foreach(json_object_get(answer, "faulty_workers"), i, worker) found |=
        kl_json_get_id(worker, "launch") == p->child.launch;
    for (i = 0; i < control.faulty_count; i++) found |= control.faulty[i].launch == p->child.launch;
    json_decref(answer);
    return found;
}

/* A process that exits with an error fails the job, since a replacement would only repeat the error. There
 * are two exceptions: a server, because the master may have dismissed it and otherwise ends the job itself,
 * and a worker that the master has evicted as faulty. */
static void on_exit_of(supervisor *s, kl_job_process *p, int status) {
    int number = killing_signal(status);
    kl_error cause;
    if (p->role == KL_WORKER && !p->host) kl_child_collect_mark(&p->child, s->plan->storage->url.text);
    if (p->overdue && !p->child.finished && number == SIGKILL) {
        p->leaving = true;
        kl_logf(&s->plan->log,
                "%s %s, so it was ended: the job is done, and another worker has run the rest of the script",
                kl_job_process_name(p).text,
                p->joined ? "was still stuck in its work" : "had not got through its start");
    }
    bool save_is_lost = p->role == KL_MASTER && !p->leaving && number == SIGKILL &&
                        kl_now_ms() - s->stopping_ms < MASTER_START_MS;
    if (s->stopping && save_is_lost)
        /* Another master can still write the checkpoint. If none starts, the job stops without one. */
        (void)kl_process_set_start(&s->set, KL_MASTER, &cause);
    if (s->stopping) return;
    if (p->leaving) {
        kl_child_release_held(&p->child);
        return;
    }
    /* What an exit of the process's own means depends on whether the job is done, so that must be known. */
    check_folder(s, number ? &s->polled_storage : s->plan->storage);
    if (s->lost_folder) return;
    if (!number && WEXITSTATUS(status) && p->role != KL_PSERVER && !was_found_faulty(s, p)) {
        describe_exit(p, status, s->done ? " after the job was done" : "", &cause);
        fail(s, &p->child, &cause);
        return;
    }
    kl_child_release_held(&p->child);
    p->released = !number && !WEXITSTATUS(status);
    if (p->released) {
        describe_exit(
            p, status,
            " before the job was done, and no worker is left: each must take tasks until the job ends",
            &cause);
        if (!s->done && p->role == KL_WORKER && !kl_process_set_count_alive(&s->set, KL_WORKER))
            fail(s, NULL, &cause);
        return;
    }
    (is_preemption(number) ? note_kill : note_crash)(s, p, status);
}

static void replace_watchdog(supervisor *s) {
    kl_error err;
    kl_watchdog_dismiss(&s->set.watchdog);
    if (kl_watchdog_start(&s->set.watchdog, &err)) fail(s, NULL, &err);
    for (size_t i = 0; i < s->set.processes.count; i++)
        if (s->set.processes.at[i]->child.pid)
            kl_watchdog_watch(&s->set.watchdog, s->set.processes.at[i]->child.pid);
    for (size_t b = 0; b < s->set.host_pool.count; b++)
        kl_watchdog_watch(&s->set.watchdog, s->set.host_pool.hosts[b].connection.ssh.pid);
}

/* A child's group is killed before the child is reaped, while its number cannot yet be anyone else's. */
static void reap(supervisor *s) {
    for (pid_t pid; (pid = kl_process_find_exited());) {
        kl_job_process *p = kl_process_set_find(&s->set, pid);
        if (p) kl_child_ended(&p->child, &s->set.watchdog);
        kl_host_pool_note_exit(&s->set.host_pool, pid);
        int status = kl_process_reap(pid);
        if (p)
            on_exit_of(s, p, status);
        else if (pid == s->set.watchdog.pid)
            replace_watchdog(s);
    }
    for (size_t i = 0; i < s->set.processes.count; i++) {
        kl_job_process *p = s->set.processes.at[i];
        if (!p->has_exited) continue;
        p->has_exited = false;
        kl_child_ended(&p->child, &s->set.watchdog);
        on_exit_of(s, p, p->exit_status);
    }
}

static void cause_chaos(supervisor *s, uint64_t now_ms) {
    if (!s->plan->chaos_ms || now_ms < s->chaos_ms || s->done || s->stopping) return;
    s->chaos_ms = now_ms + s->plan->chaos_ms;
    const kl_job_process *victim = NULL;
    for (size_t i = 0, alive = 0; i < s->set.processes.count; i++)
        if (s->set.processes.at[i]->child.running && s->set.processes.at[i]->pid &&
            !kl_rng_below(&s->rng, ++alive))
            victim = s->set.processes.at[i];
    if (s->chaos_kills == CHAOS_KILLS_BEFORE_PAUSE || !victim) return;
    kl_logf(&s->plan->log, "chaos: killing %s %u%s", kl_role_name(victim->role), victim->pid,
            kl_job_process_place(victim).text);
    tell_master(s, KL_PREEMPTED, victim);
    kl_job_process_signal(victim, SIGKILL, true);
    if (++s->chaos_kills == CHAOS_KILLS_BEFORE_PAUSE)
        kl_logf(&s->plan->log, "chaos: holding off until the job gets further");
}

static void note_silence(const supervisor *s) {
    kl_path names = {""};
    for (size_t i = 0; i < s->set.processes.count; i++)
        if (s->set.processes.at[i]->child.running && s->set.processes.at[i]->role != KL_PSERVER)
            names = kl_path_of("%s%s %s", names.text, *names.text ? "," : "",
                               kl_job_process_name(s->set.processes.at[i]).text);
    if (s->done)
        kl_logf(&s->plan->log, "the job is done: waiting for its workers to exit:%s", names.text);
    else
        kl_logf(&s->plan->log, "no master has reported for %d s: see whether the job's folder can be written",
                SILENCE_MS / 1000);
}

/* A status lists every process, so the master of a large job is asked less often. */
static uint64_t look_interval_ms(const supervisor *s) {
    return KL_MIN(KL_MAX(LOOK_MS, s->set.processes.count), RESTING_LOOK_MS);
}

/* Acts on the last status. One from a master that has since died is still the best that is known. */
static void follow_status(supervisor *s, uint64_t now_ms) {
    const json_t *status = s->done ? NULL : s->poller.status;
    int64_t step = kl_json_get_integer(status, "step");
    if (step > s->best_step) {
        s->best_step = step;
        s->stepped_ms = now_ms;
        s->look_ms = KL_MIN(s->look_ms, now_ms + look_interval_ms(s));
        s->crashes = s->kills = s->chaos_kills = s->false_starts = 0;
    }
    if (!s->done && !s->stopping) {
        kl_process_set_follow(&s->set, status, now_ms);
        kl_hangs_name_absent(&s->set, status, now_ms);
    }
    s->plan->progress(s->plan->context, status);
}

/* Makes the periodic checks, and sends the master a question whose answer the main loop collects. */
static void look(supervisor *s, uint64_t now_ms) {
    kl_error cause;
    uint64_t gap_ms = s->poller.conn ? BUCKET_CHECK_MS : MASTERLESS_CHECK_MS;
    if (!kl_storage_is_remote(&s->polled_storage) || now_ms - s->checked_ms >= gap_ms ||
        kl_job_lock_check(s->plan->lock, "", &cause))
        check_folder(s, &s->polled_storage);
    if (s->lost_folder) return;
    if (!s->stopping && kl_hangs_check_terminal(&s->hangs, &s->set, &cause)) fail(s, NULL, &cause);
    if (s->done) kl_hangs_end_leftovers(&s->hangs, &s->set, now_ms);
    bool is_unanswered = !s->poller.conn || s->poller.asked_ms;
    bool is_silent = is_unanswered && now_ms > s->poller.heard_ms + SILENCE_MS;
    if (is_silent && !s->silence_noted) note_silence(s);
    s->silence_noted = is_silent;
    bool is_resting = !s->stopping && now_ms - s->stepped_ms > REST_AFTER_MS;
    s->look_ms = now_ms + (is_resting ? RESTING_LOOK_MS : look_interval_ms(s));
    kl_status_poller_ask(&s->poller);
    if (is_unanswered) follow_status(s, now_ms);
}

/* The job's processes come first, and then each host's ssh. */
static kl_child *child_at(const supervisor *s, size_t index) {
    size_t processes = s->set.processes.count;
    return index < processes ? &s->set.processes.at[index]->child
                             : &s->set.host_pool.hosts[index - processes].connection.ssh;
}

static void wait_for_events(supervisor *s) {
    uint64_t now_ms = kl_now_ms(), until_ms = KL_MIN(s->look_ms, kl_status_poller_due_ms(&s->poller, now_ms));
    if (s->plan->chaos_ms && !s->done && !s->stopping) until_ms = KL_MIN(until_ms, s->chaos_ms);
    size_t count = s->set.processes.count + s->set.host_pool.count;
    if (!kl_list_reserve(&s->polled, 2 * count + 1)) count = 0;
    struct pollfd *polled = s->polled.at;
    polled[0] = (struct pollfd){.fd = wake_pipe[0], .events = POLLIN};
    for (size_t i = 0; i < 2 * count; i++)
        polled[i + 1] = (struct pollfd){.fd = child_at(s, i / 2)->pipes[i % 2].fd, .events = POLLIN};
    poll(polled, 2 * count + 1, until_ms > now_ms ? (int)(until_ms - now_ms) : 0);
    for (char bytes[256]; read(wake_pipe[0], bytes, sizeof bytes) > 0;) continue;
    for (size_t i = 0; i < count; i++)
        if (polled[2 * i + 1].revents || polled[2 * i + 2].revents || child_at(s, i)->held.size)
            kl_child_read(child_at(s, i));
}

static bool is_over(const supervisor *s) {
    if (stop_at_once || s->lost_folder) return true;
    if (kl_process_set_count_alive(&s->set, KL_MASTER)) return false;
    return s->stopping ||
           (s->done && (s->plan->own_workers || !kl_process_set_count_alive(&s->set, KL_WORKER)));
}

static void watch(supervisor *s) {
    s->poller.heard_ms = s->stepped_ms = kl_now_ms();
    s->chaos_ms = s->poller.heard_ms + s->plan->chaos_ms;
    while (!is_over(s)) {
        wait_for_events(s);
        bool orphaned = s->plan->parent && getppid() != s->plan->parent;
        if ((stop_signal || orphaned) && !s->stopping) {
            s->out->signal = orphaned ? SIGHUP : stop_signal;
            if (s->out->signal == SIGINT && !s->done)
                kl_logf(&s->plan->log, "writing a checkpoint; Ctrl-C again stops at once");
            stop(s);
        }
        reap(s);
        tend_hosts(s);
        uint64_t now_ms = kl_now_ms();
        cause_chaos(s, now_ms);
        if (kl_status_poller_collect(&s->poller)) follow_status(s, now_ms);
        if (now_ms >= s->look_ms) look(s, now_ms);
        fill_processes(s);
        tell_masters_to_stop(s, now_ms);
    }
}

static void kill_and_reap_all(supervisor *s) {
    s->stopping = true;
    kl_host_pool_dismiss(&s->set.host_pool);
    for (size_t i = 0; i < s->set.processes.count; i++)
        if (s->set.processes.at[i]->child.running)
            kl_child_ended(&s->set.processes.at[i]->child, &s->set.watchdog);
    kl_watchdog_dismiss(&s->set.watchdog);
    kl_process_reap_all();
    for (size_t i = 0; i < s->set.processes.count; i++)
        kl_child_collect_mark(&s->set.processes.at[i]->child, s->plan->storage->url.text);
    check_folder(s, s->plan->storage);
    if (!s->lost_folder) kl_job_dir_sweep(s->plan->storage->url.text);
}

/* Works out how the run ended. The master's error takes precedence, since workers that are told of a failure
 * then exit with errors of their own. */
static kl_code conclude(supervisor *s, kl_error *err) {
    if (s->lost_folder) return (*err = s->failure).code;
    s->plan->progress(s->plan->context, NULL);
    kl_control control;
    kl_control_read(s->plan->storage, &control, &(kl_error){0});
    s->out->poison = control.poison;
    if (!s->done && control.state == KL_RUN_FAILED) return kl_fail(err, KL_EFAILED, 0, "%s", control.error);
    if (s->culprit) kl_child_release_held(s->culprit);
    if (!s->done)
        kl_status_record(s->plan->storage, s->failure.code ? KL_RUN_FAILED : KL_RUN_STOPPED,
                         s->failure.code ? s->failure.text : NULL);
    *err = s->failure;
    return err->code;
}

kl_code kl_supervise(const kl_supervision *plan, kl_supervised *out, kl_error *err) {
    *out = (kl_supervised){0};
    supervisor s = {.plan = plan,
                    .out = out,
                    .polled_storage = kl_storage_impatient(plan->storage, NULL),
                    .rng = {kl_random_id()},
                    .done = kl_job_dir_is_done(plan->storage)};
    kl_child_allow_descriptors();
    kl_code rc = kl_process_set_open(&s.set, plan, err);
    if (!rc && !kl_list_reserve(&s.polled, 1)) rc = kl_fail_memory(err);
    if (!rc)
        rc = kl_fs_make_folders(kl_path_of("%s/logs", kl_job_local_folder(plan->storage->url.text).text).text,
                                err);
    if (!rc) rc = catch_signals(err);
    if (!rc) rc = kl_status_poller_open(&s.poller, &s.polled_storage, plan->job_id, err);
    if (!rc) rc = kl_watchdog_start(&s.set.watchdog, err);
    if (!rc) {
        kl_job_dir_sweep(plan->storage->url.text);
        if (!s.done) kl_status_record(plan->storage, KL_RUN_RUNNING, NULL);
        fill_processes(&s);
        watch(&s);
        kill_and_reap_all(&s);
        if (!s.lost_folder) kl_job_local_folder_upload_logs(&s.polled_storage);
        rc = conclude(&s, err);
    }
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    memcpy(out->restarts, s.set.restarts, sizeof out->restarts);
    kl_process_set_free(&s.set);
    free(s.polled.at);
    kl_status_poller_close(&s.poller);
    return rc;
}

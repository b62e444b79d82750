#include "launch/launch.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "launch/broadcast.h"
#include "net/address_probe.h"

enum { COMMAND = 0 }; /* The command's index among the children. */
enum { WAITING_TICK_MS = 100, RUNNING_TICK_MS = 1000, REMARK_MS = 1000, REMINDER_MS = 30000 };
enum { MOST_REPLACEMENTS = 200, HELPERS_END_MS = 10000 };
/* A status this high means that a command could not be run, or died of a signal. */
enum { LEAST_SHELL_STATUS = 126 };

typedef struct {
    kl_launch_recipe *recipe;
    const kl_launch_options *options;
    kl_init init;
    kl_finder *finder;
    kl_broadcast *broadcast;

    kl_membership members; /* They are as of the last look that succeeded. */
    uint64_t members_digest, plan_digest;
    kl_launch_plan plan;
    size_t probed;     /* How many of plan.awaited have answered. */
    bool outdated;     /* The plan has changed since the last start. */
    bool trouble_told; /* A failure to look has been logged while the command runs. */
    uint32_t replacements;
} launch;

static void free_plan(kl_launch_plan *plan) {
    for (size_t i = 0; i < KL_MAX_CHILDREN; i++) kl_command_line_free(&plan->programs[i]);
    free(plan->awaited.at);
    *plan = (kl_launch_plan){0};
}

static bool is_passing(kl_code rc) { return rc == KL_EAGAIN || rc == KL_EUNAVAILABLE; }
static bool is_chief(const launch *l) {
    return l->members.task_type == KL_TASK_TYPE_WORKERS && !l->members.rank;
}

static void close_broadcast(launch *l) {
    kl_broadcast_close(l->broadcast);
    l->broadcast = NULL;
}

static kl_code compose(launch *l, kl_error *err) {
    free_plan(&l->plan);
    l->probed = 0;
    if (!l->members.spare && l->recipe->compose(l->recipe, &l->members, &l->plan, err)) return err->code;
    /* Otherwise each Python process orders a set of strings in its own way, and members disagree. */
    kl_command_line_default(&l->plan.programs[COMMAND], "PYTHONHASHSEED", "0");
    uint64_t digest = l->plan.peers_digest + 1;
    for (size_t i = 0; i < KL_MAX_CHILDREN; i++)
        digest = kl_command_line_digest(&l->plan.programs[i], digest);
    l->outdated |= digest != l->plan_digest;
    l->plan_digest = digest;
    if (l->broadcast) kl_broadcast_set_members(l->broadcast, &l->members);
    return KL_OK;
}

/* Brings the members and the plan up to date. */
static kl_code look(launch *l, kl_error *err) {
    kl_membership found = {.rank = -1};
    kl_code rc = l->finder ? l->finder->look(l->finder, &found, err) : KL_OK;
    uint64_t digest = kl_membership_digest(&found);
    if (rc || (l->plan_digest && digest == l->members_digest && found.rank == l->members.rank &&
               found.done == l->members.done)) {
        kl_membership_free(&found);
        return rc;
    }
    kl_membership_free(&l->members);
    l->members = found;
    l->members_digest = digest;
    if (found.spare && !found.done) kl_logf(l->options->log, "every rank is taken: standing by for one");
    return compose(l, err);
}

static void rest(launch *l, bool looking, uint32_t timeout_ms) {
    int fds[KL_TASK_TYPES + 1] = {l->broadcast ? kl_broadcast_fd(l->broadcast) : -1};
    for (kl_task_type task_type = 0; task_type < KL_TASK_TYPES; task_type++)
        fds[1 + task_type] = l->finder && looking ? l->finder->fds[task_type] : -1;
    kl_init_wait(&l->init, fds, KL_COUNT(fds), timeout_ms);
}

/* Repeats `step` until it is done, or this process is told to stop. Says what it waits for. */
static kl_code await(launch *l, kl_code (*step)(launch *, kl_error *), bool looking, kl_error *err) {
    uint64_t since_ms = kl_now_ms(), said_ms = 0, timeout_ms = l->options->timeout_ms;
    kl_error said = {0};
    for (; !l->init.stop_signal; rest(l, looking, WAITING_TICK_MS)) {
        kl_code rc = step(l, err);
        kl_init_wait(&l->init, NULL, 0, 0);
        if (l->init.stop_signal) break;
        if (!is_passing(rc)) return rc;
        uint64_t now_ms = kl_now_ms();
        if (l->members.spare) since_ms = now_ms;
        if (timeout_ms && now_ms - since_ms >= timeout_ms)
            return kl_fail(err, KL_EUNAVAILABLE, 0, "gave up after %g s (--timeout): %s",
                           (double)timeout_ms / 1000, err->text);
        uint64_t gap_ms = strcmp(err->text, said.text) ? REMARK_MS : REMINDER_MS;
        if (now_ms - since_ms < WAITING_TICK_MS || now_ms - said_ms < gap_ms) continue;
        kl_logf(l->options->log, "waiting: %s", err->text);
        said = *err;
        said_ms = now_ms;
    }
    return KL_OK;
}

static kl_code begin_broadcast(launch *l, kl_error *err) {
    const kl_launch_options *o = l->options;
    int port = o->broadcast_port ? (int)o->broadcast_port
                                 : l->members.task_types[KL_TASK_TYPE_WORKERS].at[0].port - 1;
    if (kl_broadcast_open(o->broadcast, &l->members, port, l->init.cancel_fd, o->log, &l->broadcast, err))
        return err->code;
    if (is_chief(l) && !o->prepare && !access(o->broadcast, F_OK))
        kl_logf(o->log, "%s is from before this start, and is published only when it is written again",
                o->broadcast);
    return KL_OK;
}

static kl_code get_ready(launch *l, kl_error *err) {
    if (look(l, err)) return err->code;
    if (l->outdated) close_broadcast(l);
    l->outdated = false;
    if (l->members.spare) return l->members.done ? KL_OK : kl_fail(err, KL_EAGAIN, 0, "every rank is taken");
    for (; !l->options->no_probe && l->probed < l->plan.awaited.count; l->probed++)
        if (kl_probe(&l->plan.awaited.at[l->probed], l->init.cancel_fd, err)) return err->code;
    if (!l->options->broadcast) return KL_OK;
    if (!l->broadcast && begin_broadcast(l, err)) return err->code;
    return is_chief(l) ? KL_OK : kl_broadcast_fetch(l->broadcast, err);
}

/* ---- While the command runs ---- */

static kl_code tend_helpers(launch *l, kl_error *err) {
    for (size_t i = COMMAND + 1; i < KL_MAX_CHILDREN; i++) {
        const kl_init_child *helper = &l->init.children[i];
        const kl_command_line *program = &l->plan.programs[i];
        if (helper->pid || !helper->status || !program->argv.count) continue;
        kl_termination_log termination = kl_termination_log_of_command(helper->status, (kl_exit_context){0});
        if (helper->status <= 128 || l->replacements++ >= MOST_REPLACEMENTS)
            return kl_fail(err, KL_EIO, 0, "the %s failed: %s", program->argv.at[1], termination.text);
        kl_logf(l->options->log, "replacing the %s: %s", program->argv.at[1], termination.text);
        if (kl_init_start(&l->init, i, program, err)) return err->code;
    }
    return KL_OK;
}

static kl_code check_on_the_job(launch *l, kl_error *err) {
    if (l->broadcast && kl_broadcast_notice(l->broadcast, err)) return err->code;
    kl_code rc = look(l, err);
    if (rc == KL_EUNAVAILABLE && !l->trouble_told)
        kl_logf(l->options->log, "%s; the command runs on", err->text);
    l->trouble_told = rc == KL_EUNAVAILABLE;
    if (l->options->no_restart && !l->members.spare) l->outdated = false;
    if (rc && !is_passing(rc)) return rc;
    return l->outdated ? KL_OK : tend_helpers(l, err);
}

static bool succeeded(const launch *l) {
    return !l->outdated && !l->init.stop_signal && !l->init.children[COMMAND].status;
}

/* Helpers, such as a master, end with the job, and other members may need them until then. */
static void let_helpers_end(launch *l) {
    uint64_t until_ms = kl_now_ms() + HELPERS_END_MS;
    while (succeeded(l) && kl_init_has_a_child(&l->init) && kl_now_ms() < until_ms)
        kl_init_wait(&l->init, NULL, 0, WAITING_TICK_MS);
}

/* Returns once the command has ended, with all its descendants. The command is stopped if the plan becomes
 * outdated. */
static kl_code supervise(launch *l, kl_error *err) {
    kl_code rc = KL_OK;
    kl_init *init = &l->init;
    for (;;) {
        rest(l, !init->told, RUNNING_TICK_MS);
        if (!init->children[COMMAND].pid) break;
        if (init->told) {
            close_broadcast(l);
            continue;
        }
        rc = check_on_the_job(l, err);
        kl_init_wait(init, NULL, 0, 0);
        if (!init->children[COMMAND].pid) l->outdated = false;
        if ((!rc && !l->outdated) || init->told || !init->children[COMMAND].pid) continue;
        kl_logf(l->options->log, "stopping the command: %s",
                rc ? err->text : "it is run again, since a member of the job has been replaced");
        kl_init_stop(init);
    }
    if (!rc && l->broadcast) rc = kl_broadcast_notice(l->broadcast, err);
    if (!rc) let_helpers_end(l);
    kl_init_clear(init);
    return rc;
}

static kl_code run_preparation(launch *l, kl_error *err) {
    kl_command_line shell = {0};
    kl_command_line_add(&shell, "sh");
    kl_command_line_add(&shell, "-c");
    kl_command_line_add(&shell, "%s", l->options->prepare);
    for (char **change = l->plan.programs[COMMAND].changes.at; change && *change; change++)
        kl_command_line_change(&shell, "%s", *change);
    kl_code rc = kl_init_start(&l->init, COMMAND, &shell, err);
    kl_command_line_free(&shell);
    while (!rc && l->init.children[COMMAND].pid) kl_init_wait(&l->init, NULL, 0, RUNNING_TICK_MS);
    kl_init_clear(&l->init);
    if (rc || succeeded(l)) return rc ? rc : kl_broadcast_publish(l->broadcast, err);
    kl_logf(l->options->log, "--prepare did not succeed, so the command is not run");
    return KL_OK;
}

static kl_code check_delivered(launch *l, kl_error *err) {
    /* A member may be replaced before it has the file. */
    kl_code rc = look(l, err);
    l->outdated = false;
    return rc && !is_passing(rc) ? rc : kl_broadcast_check_delivered(l->broadcast, err);
}

static kl_code start_all(launch *l, kl_error *err) {
    for (size_t i = 0; i < KL_MAX_CHILDREN && l->plan.programs[i].argv.count; i++) {
        kl_code rc = kl_init_start(&l->init, i, &l->plan.programs[i], err);
        if (!rc) continue;
        kl_init_clear(&l->init);
        return rc;
    }
    return KL_OK;
}

static kl_code run_once(launch *l, kl_error *err) {
    const kl_membership *m = &l->members;
    if (m->rank >= 0)
        kl_logf(l->options->log, "this is %s %d of %zu",
                m->task_type == KL_TASK_TYPE_WORKERS ? "worker" : "server", m->rank,
                m->task_types[m->task_type].count);
    if (l->recipe->prepare(l->recipe, m, err)) return err->code;
    bool publishes = l->broadcast && is_chief(l);
    if (publishes && l->options->prepare) {
        kl_code rc = run_preparation(l, err);
        if (rc || !succeeded(l)) return rc;
    }
    if (start_all(l, err) || supervise(l, err)) return err->code;
    return publishes && succeeded(l) ? await(l, check_delivered, true, err) : KL_OK;
}

static kl_termination_log termination_without_command(const launch *l) {
    int number = l->init.stop_signal;
    kl_termination_log termination = {.status = number ? 128 + number : 0};
    if (number)
        snprintf(termination.text, sizeof termination.text, "%s (signal %d) while the launcher was waiting",
                 strsignal(number), number);
    else
        kl_logf(l->options->log, "the job has ended, and this spare was not needed");
    return termination;
}

static kl_code run(launch *l, kl_termination_log *termination, kl_error *err) {
    for (;;) {
        if (await(l, get_ready, true, err)) return err->code;
        if (l->init.stop_signal || l->members.spare) break;
        uint64_t memory_kills = kl_memory_kills();
        l->init.overdue = false;
        if (run_once(l, err)) return err->code;
        if (l->outdated) continue;
        int status = l->init.children[COMMAND].status;
        *termination = (kl_termination_log){.status = status};
        if (l->plan.explains_failure && status < LEAST_SHELL_STATUS) return KL_OK;
        *termination =
            kl_termination_log_of_command(status, (kl_exit_context){l->init.stop_signal, l->init.overdue,
                                                                    kl_memory_kills() > memory_kills});
        return KL_OK;
    }
    *termination = termination_without_command(l);
    return KL_OK;
}

kl_code kl_launch(kl_launch_recipe *recipe, const kl_launch_options *options, kl_termination_log *termination,
                  kl_error *err) {
    launch l = {.recipe = recipe, .options = options};
    kl_code rc = kl_init_open(&l.init, options->grace_ms, err);
    if (!rc) rc = recipe->find(recipe, l.init.cancel_fd, &l.finder, err);
    if (!rc) rc = run(&l, termination, err);
    close_broadcast(&l);
    if (l.finder) l.finder->close(l.finder);
    free_plan(&l.plan);
    kl_membership_free(&l.members);
    kl_init_close(&l.init);
    return rc;
}

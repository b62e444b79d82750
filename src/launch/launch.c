#include "launch/launch.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "launch/handoff.h"
#include "net/probe.h"

enum { COMMAND = 0 }; /* among the children */
enum { WAITING_TICK_MS = 100, RUNNING_TICK_MS = 1000, REMARK_MS = 1000, REMINDER_MS = 30000 };
enum { MOST_REPLACEMENTS = 200, HELPERS_END_MS = 10000 };
enum { LEAST_SHELL_STATUS = 126 }; /* From here on, a command could not be run, or died of a signal. */

typedef struct {
    kl_recipe *recipe;
    const kl_launch_options *options;
    kl_family family;
    kl_finder *finder;
    kl_handoff *handoff;

    kl_membership members; /* as of the last look that succeeded */
    uint64_t members_digest, plan_digest;
    kl_plan plan;
    size_t probed;     /* of plan.awaited */
    bool outdated;     /* the plan has changed since the last start */
    bool trouble_told; /* while the command runs */
    uint32_t replacements;
} launch;

static void free_plan(kl_plan *plan) {
    for (size_t i = 0; i < KL_MAX_CHILDREN; i++) kl_program_free(&plan->programs[i]);
    free(plan->awaited.at);
    *plan = (kl_plan){0};
}

static bool is_passing(kl_code rc) { return rc == KL_EAGAIN || rc == KL_EUNAVAILABLE; }
static bool is_chief(const launch *l) { return l->members.team == KL_TEAM_WORKERS && !l->members.rank; }

static void close_handoff(launch *l) {
    kl_handoff_close(l->handoff);
    l->handoff = NULL;
}

static kl_code compose(launch *l, kl_error *err) {
    free_plan(&l->plan);
    l->probed = 0;
    if (!l->members.spare && l->recipe->compose(l->recipe, &l->members, &l->plan, err)) return err->code;
    /* Otherwise each Python process orders a set of strings in its own way, and members disagree. */
    kl_program_default(&l->plan.programs[COMMAND], "PYTHONHASHSEED", "0");
    uint64_t digest = l->plan.peers_digest + 1;
    for (size_t i = 0; i < KL_MAX_CHILDREN; i++) digest = kl_program_digest(&l->plan.programs[i], digest);
    l->outdated |= digest != l->plan_digest;
    l->plan_digest = digest;
    if (l->handoff) kl_handoff_set_members(l->handoff, &l->members);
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
    int fds[KL_TEAMS + 1] = {l->handoff ? kl_handoff_fd(l->handoff) : -1};
    for (kl_team team = 0; team < KL_TEAMS; team++)
        fds[1 + team] = l->finder && looking ? l->finder->fds[team] : -1;
    kl_family_wait(&l->family, fds, KL_COUNT(fds), timeout_ms);
}

/* Repeats `step` until it is done, or this process is told to stop. Says what it waits for. */
static kl_code await(launch *l, kl_code (*step)(launch *, kl_error *), bool looking, kl_error *err) {
    uint64_t since_ms = kl_now_ms(), said_ms = 0, timeout_ms = l->options->timeout_ms;
    kl_error said = {0};
    for (; !l->family.stop_signal; rest(l, looking, WAITING_TICK_MS)) {
        kl_code rc = step(l, err);
        kl_family_wait(&l->family, NULL, 0, 0);
        if (l->family.stop_signal) break;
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

static kl_code begin_handoff(launch *l, kl_error *err) {
    const kl_launch_options *o = l->options;
    int port = o->handoff_port ? (int)o->handoff_port : l->members.teams[KL_TEAM_WORKERS].at[0].port - 1;
    if (kl_handoff_open(o->handoff, &l->members, port, l->family.cancel_fd, o->log, &l->handoff, err))
        return err->code;
    if (is_chief(l) && !o->prepare && !access(o->handoff, F_OK))
        kl_logf(o->log, "%s is from before this start, and is published only when it is written again",
                o->handoff);
    return KL_OK;
}

static kl_code get_ready(launch *l, kl_error *err) {
    if (look(l, err)) return err->code;
    if (l->outdated) close_handoff(l);
    l->outdated = false;
    if (l->members.spare) return l->members.done ? KL_OK : kl_fail(err, KL_EAGAIN, 0, "every rank is taken");
    for (; !l->options->no_probe && l->probed < l->plan.awaited.count; l->probed++)
        if (kl_probe(&l->plan.awaited.at[l->probed], l->family.cancel_fd, err)) return err->code;
    if (!l->options->handoff) return KL_OK;
    if (!l->handoff && begin_handoff(l, err)) return err->code;
    return is_chief(l) ? KL_OK : kl_handoff_fetch(l->handoff, err);
}

/* ---- While the command runs ---- */

static kl_code tend_helpers(launch *l, kl_error *err) {
    for (size_t i = COMMAND + 1; i < KL_MAX_CHILDREN; i++) {
        const kl_family_child *helper = &l->family.children[i];
        const kl_program *program = &l->plan.programs[i];
        if (helper->pid || !helper->status || !program->argv.count) continue;
        kl_ending ending = kl_ending_of_command(helper->status, (kl_circumstances){0});
        if (helper->status <= 128 || l->replacements++ >= MOST_REPLACEMENTS)
            return kl_fail(err, KL_EIO, 0, "the %s failed: %s", program->argv.at[1], ending.text);
        kl_logf(l->options->log, "replacing the %s: %s", program->argv.at[1], ending.text);
        if (kl_family_start(&l->family, i, program, err)) return err->code;
    }
    return KL_OK;
}

static kl_code check_on_the_job(launch *l, kl_error *err) {
    if (l->handoff && kl_handoff_notice(l->handoff, err)) return err->code;
    kl_code rc = look(l, err);
    if (rc == KL_EUNAVAILABLE && !l->trouble_told)
        kl_logf(l->options->log, "%s; the command runs on", err->text);
    l->trouble_told = rc == KL_EUNAVAILABLE;
    if (l->options->no_restart && !l->members.spare) l->outdated = false;
    if (rc && !is_passing(rc)) return rc;
    return l->outdated ? KL_OK : tend_helpers(l, err);
}

static bool succeeded(const launch *l) {
    return !l->outdated && !l->family.stop_signal && !l->family.children[COMMAND].status;
}

/* They end with the job, and other members may need them until then. */
static void let_helpers_end(launch *l) {
    uint64_t until_ms = kl_now_ms() + HELPERS_END_MS;
    while (succeeded(l) && kl_family_has_a_child(&l->family) && kl_now_ms() < until_ms)
        kl_family_wait(&l->family, NULL, 0, WAITING_TICK_MS);
}

/* Until the command has ended, with all its descendants. It is stopped if the plan becomes outdated. */
static kl_code supervise(launch *l, kl_error *err) {
    kl_code rc = KL_OK;
    kl_family *family = &l->family;
    for (;;) {
        rest(l, !family->told, RUNNING_TICK_MS);
        if (!family->children[COMMAND].pid) break;
        if (family->told) {
            close_handoff(l);
            continue;
        }
        rc = check_on_the_job(l, err);
        kl_family_wait(family, NULL, 0, 0);
        if (!family->children[COMMAND].pid) l->outdated = false;
        if ((!rc && !l->outdated) || family->told || !family->children[COMMAND].pid) continue;
        kl_logf(l->options->log, "stopping the command: %s",
                rc ? err->text : "it is run again, since a member of the job has been replaced");
        kl_family_stop(family);
    }
    if (!rc && l->handoff) rc = kl_handoff_notice(l->handoff, err);
    if (!rc) let_helpers_end(l);
    kl_family_clear(family);
    return rc;
}

static kl_code run_preparation(launch *l, kl_error *err) {
    kl_program shell = {0};
    kl_program_add(&shell, "sh");
    kl_program_add(&shell, "-c");
    kl_program_add(&shell, "%s", l->options->prepare);
    for (char **change = l->plan.programs[COMMAND].changes.at; change && *change; change++)
        kl_program_change(&shell, "%s", *change);
    kl_code rc = kl_family_start(&l->family, COMMAND, &shell, err);
    kl_program_free(&shell);
    while (!rc && l->family.children[COMMAND].pid) kl_family_wait(&l->family, NULL, 0, RUNNING_TICK_MS);
    kl_family_clear(&l->family);
    if (rc || succeeded(l)) return rc ? rc : kl_handoff_publish(l->handoff, err);
    kl_logf(l->options->log, "--prepare did not succeed, so the command is not run");
    return KL_OK;
}

static kl_code check_delivered(launch *l, kl_error *err) {
    kl_code rc = look(l, err); /* a member may be replaced before it has the file */
    l->outdated = false;
    return rc && !is_passing(rc) ? rc : kl_handoff_check_delivered(l->handoff, err);
}

static kl_code start_all(launch *l, kl_error *err) {
    for (size_t i = 0; i < KL_MAX_CHILDREN && l->plan.programs[i].argv.count; i++) {
        kl_code rc = kl_family_start(&l->family, i, &l->plan.programs[i], err);
        if (!rc) continue;
        kl_family_clear(&l->family);
        return rc;
    }
    return KL_OK;
}

static kl_code run_once(launch *l, kl_error *err) {
    const kl_membership *m = &l->members;
    if (m->rank >= 0)
        kl_logf(l->options->log, "this is %s %d of %zu", m->team == KL_TEAM_WORKERS ? "worker" : "server",
                m->rank, m->teams[m->team].count);
    if (l->recipe->prepare(l->recipe, m, err)) return err->code;
    bool publishes = l->handoff && is_chief(l);
    if (publishes && l->options->prepare) {
        kl_code rc = run_preparation(l, err);
        if (rc || !succeeded(l)) return rc;
    }
    if (start_all(l, err) || supervise(l, err)) return err->code;
    return publishes && succeeded(l) ? await(l, check_delivered, true, err) : KL_OK;
}

static kl_ending ending_without_command(const launch *l) {
    int number = l->family.stop_signal;
    kl_ending ending = {.status = number ? 128 + number : 0};
    if (number)
        snprintf(ending.text, sizeof ending.text, "%s (signal %d) while the launcher was waiting",
                 strsignal(number), number);
    else
        kl_logf(l->options->log, "the job has ended, and this spare was not needed");
    return ending;
}

static kl_code run(launch *l, kl_ending *ending, kl_error *err) {
    for (;;) {
        if (await(l, get_ready, true, err)) return err->code;
        if (l->family.stop_signal || l->members.spare) break;
        uint64_t memory_kills = kl_memory_kills();
        l->family.overdue = false;
        if (run_once(l, err)) return err->code;
        if (l->outdated) continue;
        int status = l->family.children[COMMAND].status;
        *ending = (kl_ending){.status = status};
        if (l->plan.explains_failure && status < LEAST_SHELL_STATUS) return KL_OK;
        *ending = kl_ending_of_command(status, (kl_circumstances){l->family.stop_signal, l->family.overdue,
                                                                  kl_memory_kills() > memory_kills});
        return KL_OK;
    }
    *ending = ending_without_command(l);
    return KL_OK;
}

kl_code kl_launch(kl_recipe *recipe, const kl_launch_options *options, kl_ending *ending, kl_error *err) {
    launch l = {.recipe = recipe, .options = options};
    kl_code rc = kl_family_open(&l.family, options->grace_ms, err);
    if (!rc) rc = recipe->find(recipe, l.family.cancel_fd, &l.finder, err);
    if (!rc) rc = run(&l, ending, err);
    close_handoff(&l);
    if (l.finder) l.finder->close(l.finder);
    free_plan(&l.plan);
    kl_membership_free(&l.members);
    kl_family_close(&l.family);
    return rc;
}

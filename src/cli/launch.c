/* launch.c: `kilter launch`, and the same under the names paddle_k8s and tf_k8s. */
#include <stdio.h>
#include <string.h>

#include "base/fs.h"
#include "base/system_info.h"
#include "cli/common.h"
#include "compat/pod_scripts/pod_scripts.h"
#include "launch/frameworks.h"
#include "launch/rank_assignment.h"

enum { DEFAULT_TIMEOUT_MS = 30 * 60 * 1000 };

static const char about[] =
    "A pod's entry point. It waits for the job's members, gives this one a rank that a replacement inherits, "
    "and runs\n"
    "the command: again whenever an address that it was given changes. It passes signals on, reaps children "
    "and\n"
    "explains every exit. Under AdaptDL's variables, with no flags, it makes a Kilter job of the replicas.\n"
    "\nSubcommands of paddle_k8s and tf_k8s:\n";

static const char examples[] =
    "  kilter launch --framework torch --selector job-name=train --workers 4 -- python train.py\n"
    "  kilter launch --framework tensorflow --hosts a,b,c --server-hosts d,e -- python train.py\n"
    "  kilter launch start_new_trainer\n";

typedef struct {
    kl_launch_options launch;
    kl_framework_options framework;
    const char *termination_log;
} launch_settings;

#define AT(field) offsetof(launch_settings, field)

static const kl_flag member_flags[] = {
    {"framework", KL_FLAG_CHOICE, AT(framework.framework), KL_FRAMEWORK_NAMES, "whose variables to set", 0,
     0},
    {"selector", KL_FLAG_TEXT, AT(framework.selectors[0]), "LABELS",
     "the workers' pods, such as job-name=train", 0, 0},
    {"workers", KL_FLAG_U32, AT(framework.counts[0]), "N", "how many of them to wait for; more are spares", 1,
     KL_MAX_RANKS},
    {"server-selector", KL_FLAG_TEXT, AT(framework.selectors[1]), "LABELS", "the servers' pods", 0, 0},
    {"servers", KL_FLAG_U32, AT(framework.counts[1]), "N", "how many of those", 1, KL_MAX_RANKS},
    {"hosts", KL_FLAG_TEXT, AT(framework.lists[0]), "LIST",
     "without Kubernetes, the workers: a,b:PORT, or a file with such entries, or AutoDist's resource file", 0,
     0},
    {"server-hosts", KL_FLAG_TEXT, AT(framework.lists[1]), "LIST", "and the servers", 0, 0},
    {"role", KL_FLAG_CHOICE, AT(framework.task_type), "worker|server",
     "which this is (default: where it is listed)", 0, 0},
    {"rank", KL_FLAG_INTEGER, AT(framework.rank), "N",
     "its place in the list (default: this machine's first that is free)", 0, 0},
    {"port", KL_FLAG_U32, AT(framework.port), "PORT",
     "each member's; those on one host count up from it (default 29500)", 2, UINT16_MAX},
    {"chief", KL_FLAG_SWITCH, AT(framework.chief), NULL, "tensorflow: the first worker is the chief task", 0,
     0},
    {"evaluator", KL_FLAG_SWITCH, AT(framework.evaluator), NULL, "tensorflow: the last is the evaluator", 0,
     0},
    {"out", KL_FLAG_TEXT, AT(framework.folder), "DIR", "kilter, adaptdl: the job's folder, which all share",
     0, 0},
    {"handoff", KL_FLAG_TEXT, AT(launch.broadcast), "FILE",
     "worker 0 publishes this once it has written it; the others start when they have it. Between machines "
     "it needs KILTER_SECRET_FILE",
     0, 0},
    {"prepare", KL_FLAG_TEXT, AT(launch.prepare), "SHELL",
     "worker 0 runs this first, and then publishes the file", 0, 0},
    {"handoff-port", KL_FLAG_U32, AT(launch.broadcast_port), "PORT", "where (default: one below its port)", 1,
     UINT16_MAX},
    {0},
};

static const kl_flag common_flags[] = {
    {"timeout", KL_FLAG_DURATION, AT(launch.timeout_ms), "30m",
     "how long to wait for the others; 0 is for ever (default 30m)", 0, 0},
    {"grace", KL_FLAG_DURATION, AT(launch.grace_ms), "30s",
     "from SIGTERM to SIGKILL (default 30s, but PID 1 leaves a pod's end to the kubelet)", 0, 0},
    {"max-failed", KL_FLAG_U32, AT(launch.max_failed), "N",
     "exit with 3 if more workers' pods than this have failed", 0, INT32_MAX},
    {"no-restart", KL_FLAG_SWITCH, AT(launch.no_restart), NULL,
     "leave the command running when a member is replaced", 0, 0},
    {"no-probe", KL_FLAG_SWITCH, AT(launch.no_probe), NULL,
     "Paddle's trainers: do not wait until the servers listen", 0, 0},
    {"state-dir", KL_FLAG_TEXT, AT(launch.state_folder), "DIR",
     "start_trainer: for trainer_id, trainer_count and train.list (default /)", 0, 0},
    {"termination-log", KL_FLAG_TEXT, AT(termination_log), "FILE",
     "where to explain the exit (default /dev/termination-log)", 0, 0},
    {0},
};

/* Flags may also come from the environment, so that an old manifest need not change its command. */
static kl_code read_variables(const kl_flag_group *group, kl_error *err) {
    for (const kl_flag *flag = group->flags; flag->name; flag++) {
        kl_path name = kl_flag_variable("KILTER_LAUNCH_", flag->name);
        const char *text = kl_environment(name.text);
        bool is_switch = flag->kind == KL_FLAG_SWITCH;
        if (!text || (is_switch && !strcmp(text, "0"))) continue;
        if (is_switch && strcmp(text, "1") != 0)
            return kl_fail(err, KL_EINVAL, 0, "%s must be 0 or 1", name.text);
        if (kl_flag_set(group, flag, is_switch ? NULL : text, err)) return kl_wrap(err, "%s", name.text);
    }
    return KL_OK;
}

static kl_code choose_recipe(launch_settings *s, const kl_arguments *arguments,
                             const kl_strings *member_flags_given, uint32_t *max_failed,
                             kl_launch_recipe **out, kl_error *err) {
    const kl_strings *words = s->framework.command = &arguments->operands;
    if (!words->count || (arguments->before_dashes && arguments->before_dashes < words->count))
        return kl_fail(err, KL_EINVAL, 0, "give either a subcommand, or -- and a command; --help says more");
    if (!arguments->before_dashes) return kl_framework_recipe(&s->framework, &s->launch, out, err);
    if (member_flags_given->count)
        return kl_fail(err, KL_EINVAL, 0, "%s needs a command after --", member_flags_given->at[0]);
    return kl_script_recipe(words, &s->launch, max_failed, out, err);
}

/* The odd spellings are the old scripts', which people search their logs for. */
static kl_termination_log termination_of_failure(const kl_error *err, bool as_script, uint32_t max_failed) {
    bool over_limit = err->code == KL_EFAILED;
    kl_termination_log termination = {.status =
                                          over_limit ? KL_EXIT_TOO_MANY_FAILED : kl_cli_exit_status(err)};
    kl_logf(&kl_cli_log, "%s", err->text);
    snprintf(termination.text, sizeof termination.text, "%s", err->text);
    if (over_limit && as_script) {
        kl_cli_print("Failed trainer count beyond the threadhold: %u", max_failed);
        snprintf(termination.text, sizeof termination.text, "Failed trainer count beyond the threshold:  %u",
                 max_failed);
    }
    return termination;
}

static int report(kl_termination_log *termination, const char *termination_log, bool as_script) {
    kl_error err;
    termination->overwrites &= as_script;
    if (kl_termination_log_write(termination, termination_log, &err)) kl_logf(&kl_cli_log, "%s", err.text);
    if (as_script && termination->of_command) {
        kl_cli_print("job returned %d...setting pod return message...", termination->status);
        kl_cli_print("===============================");
        kl_cli_print("termination log wroted...");
    }
    return termination->status;
}

static int launch(launch_settings *s, const kl_arguments *arguments, const kl_strings *member_flags_given) {
    kl_launch_recipe *recipe = NULL;
    kl_termination_log termination = {0};
    kl_error err;
    uint32_t max_failed = 0;
    bool as_script = arguments->before_dashes;
    kl_code rc = choose_recipe(s, arguments, member_flags_given, &max_failed, &recipe, &err);
    if (!rc) rc = kl_launch(recipe, &s->launch, &termination, &err);
    if (recipe) recipe->close(recipe);
    if (rc)
        termination = termination_of_failure(&err, as_script, max_failed);
    else if (*termination.text)
        kl_logf(&kl_cli_log, "exiting with status %d: %s", termination.status, termination.text);
    return report(&termination, s->termination_log, as_script);
}

int kl_command_launch(int argc, char **argv) {
    launch_settings s = {
        .launch = {.timeout_ms = DEFAULT_TIMEOUT_MS,
                   .grace_ms = KL_DEFAULT_GRACE,
                   .max_failed = KL_NO_LIMIT,
                   .state_folder = "",
                   .log = &kl_cli_log},
        .framework = {.framework = KL_NO_FRAMEWORK, .task_type = KL_ANY_TASK_TYPE, .rank = -1}};
    kl_strings given = {0};
    const kl_flag_group groups[] = {
        {"For a command", member_flags, &s, &given},
        {"For both, and also as variables such as KILTER_LAUNCH_MAX_FAILED", common_flags, &s, NULL}};
    kl_error err;
    if (read_variables(&groups[1], &err)) return kl_cli_fail(&err);
    kl_buf text = {0};
    kl_buf_printf(&text, "%s", about);
    kl_scripts_describe(&text);
    kl_help help = {"kilter launch [flags] -- COMMAND..., or kilter launch SUBCOMMAND [flags]",
                    text.failed ? about : (char *)text.data, examples};
    kl_arguments arguments;
    int status;
    if (kl_cli_parse(&help, groups, KL_COUNT(groups), argc, argv, &arguments, &status))
        status = launch(&s, &arguments, &given);
    kl_strings_free(&arguments.operands);
    kl_strings_free(&given);
    kl_buf_free(&text);
    return status;
}

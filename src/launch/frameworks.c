#include "launch/frameworks.h"

#include <stdlib.h>

#include "base/fs.h"
#include "base/system_info.h"
#include "kilter/path.h"
#include "launch/env_settings.h"
#include "store/relay_server.h"

typedef struct {
    kl_launch_recipe recipe; /* It comes first, so that a recipe can be cast to this struct. */
    kl_framework_options given;
    const kl_launch_options *options;
    kl_relay *relay;
} framework_recipe;

static kl_code find_in_pods(const framework_recipe *r, int cancel_fd, kl_finder **out, kl_error *err) {
    kl_pod_search search = {
        .is_member = true, .task_type = r->given.task_type, .max_failed = r->options->max_failed};
    for (kl_task_type task_type = KL_TASK_TYPE_WORKERS; task_type <= KL_TASK_TYPE_SERVERS; task_type++) {
        search.task_types[task_type].selector = r->given.selectors[task_type];
        search.task_types[task_type].count = r->given.counts[task_type];
    }
    return kl_find_in_pods(&search, cancel_fd, r->options->log, out, err);
}

static kl_code find(kl_launch_recipe *recipe, int cancel_fd, kl_finder **out, kl_error *err) {
    const framework_recipe *r = (framework_recipe *)recipe;
    const kl_framework_options *o = &r->given;
    if (o->selectors[0]) return find_in_pods(r, cancel_fd, out, err);
    if (o->lists[0])
        return kl_find_in_lists(o->lists, o->task_type, o->rank, (int)o->port, r->options->log, out, err);
    return o->framework == KL_NO_FRAMEWORK ? KL_OK : kl_find_by_adaptdl(cancel_fd, out, err);
}

static kl_code compose(kl_launch_recipe *recipe, kl_membership *members, kl_launch_plan *plan,
                       kl_error *err) {
    const kl_framework_options *o = &((framework_recipe *)recipe)->given;
    for (size_t i = 0; i < o->command->count; i++)
        kl_command_line_add(plan->programs, "%s", o->command->at[i]);
    if (members->rank < 0) return KL_OK;
    size_t workers = members->task_types[KL_TASK_TYPE_WORKERS].count;
    if (kl_framework_env_lists_members(o->framework) &&
        !*members->task_types[KL_TASK_TYPE_WORKERS].at[workers - 1].host)
        return kl_fail(err, KL_EINVAL, 0,
                       "this framework needs every replica's address: set ADAPTDL_SUPERVISOR_URL, or give "
                       "--selector or --hosts");
    if (o->evaluator && workers < 2)
        return kl_fail(err, KL_EINVAL, 0, "--evaluator needs two workers or more");
    if (kl_membership_number_ports(members, (int)o->port, err)) return err->code;
    kl_framework_env_apply(o, members, plan);
    return KL_OK;
}

static kl_code prepare(kl_launch_recipe *recipe, const kl_membership *members, kl_error *err) {
    framework_recipe *r = (framework_recipe *)recipe;
    kl_relay_close(r->relay);
    r->relay = NULL;
    if (r->given.framework != KL_KILTER || members->rank || kl_environment("KILTER_STORE") ||
        members->task_types[KL_TASK_TYPE_WORKERS].count == 1)
        return KL_OK;
    return kl_relay_open(NULL, r->given.folder, members->task_types[KL_TASK_TYPE_WORKERS].at, &r->relay, err);
}

static void close_recipe(kl_launch_recipe *recipe) {
    kl_relay_close(((framework_recipe *)recipe)->relay);
    free(recipe);
}

/* Returns what is wrong with the call, or NULL. */
static const char *mistake_in(const kl_framework_options *o, const kl_launch_options *launch) {
    bool pods = o->selectors[0], lists = o->lists[0], servers = o->selectors[1] || o->lists[1];
    bool has_members = pods || lists || (o->framework != KL_NO_FRAMEWORK && kl_is_under_adaptdl());
    const struct {
        bool made;
        const char *text;
    } mistakes[] = {
        {pods && lists, "give --selector or --hosts, not both"},
        {!pods != !o->counts[0], "--selector and --workers go together"},
        {!o->selectors[1] != !o->counts[1], "--server-selector and --servers go together"},
        {o->selectors[1] && !pods, "--server-selector needs --selector"},
        {o->lists[1] && !lists, "--server-hosts needs --hosts"},
        {o->rank >= 0 && pods,
         "--rank needs --hosts; a pod asks for a rank by the annotation kilter.dev/rank"},
        {o->rank >= 0 && !lists, "--rank needs --hosts"},
        {launch->max_failed != KL_NO_LIMIT && !pods, "--max-failed needs --selector"},
        {launch->no_probe || *launch->state_folder,
         "--no-probe and --state-dir are for the subcommands of paddle_k8s"},
        {o->task_type == KL_TASK_TYPE_SERVERS && !servers,
         "--role server needs --server-selector or --server-hosts"},
        {servers && !kl_framework_env_lists_members(o->framework), "only tensorflow and paddle have servers"},
        {(o->chief || o->evaluator) && o->framework != KL_TENSORFLOW,
         "--chief and --evaluator need --framework tensorflow"},
        {o->folder && o->framework != KL_KILTER && o->framework != KL_ADAPTDL,
         "--out needs --framework kilter or adaptdl"},
        {!o->folder && o->framework == KL_KILTER,
         "a Kilter job needs a folder that all members share: give --out, or set ADAPTDL_CHECKPOINT_PATH"},
        {(launch->prepare || launch->broadcast_port) && !launch->broadcast,
         "--prepare and --handoff-port need --handoff"},
        {(o->framework != KL_NO_FRAMEWORK || launch->broadcast || o->port) && !has_members,
         "name the job's members, with --selector and --workers or with --hosts"},
    };
    for (size_t i = 0; i < KL_COUNT(mistakes); i++)
        if (mistakes[i].made) return mistakes[i].text;
    return NULL;
}

kl_code kl_framework_recipe(const kl_framework_options *framework, const kl_launch_options *options,
                            kl_launch_recipe **out, kl_error *err) {
    kl_framework_options o = *framework;
    *out = NULL;
    if (o.framework == KL_NO_FRAMEWORK && !o.selectors[0] && !o.lists[0] && kl_is_under_adaptdl())
        o.framework = KL_KILTER;
    if (o.framework == KL_KILTER && !o.folder)
        o.folder = kl_variable_or(
            "KILTER_OUT", kl_variable_or("ADAPTDL_CHECKPOINT_PATH", kl_environment("ADAPTDL_SHARE_PATH")));
    if ((o.framework == KL_KILTER ? kl_path_or_bucket_check : kl_path_check)(o.folder, err))
        return kl_wrap(err, "the job's folder");
    const char *mistake = mistake_in(&o, options);
    if (mistake) return kl_fail(err, KL_EINVAL, 0, "%s", mistake);
    if (!options->prepare && !kl_is_runnable(o.command->at[0]))
        return kl_fail(err, KL_EINVAL, 0, "cannot run %s: there is no such program", o.command->at[0]);
    if (!o.port) o.port = KL_DEFAULT_PORT;
    framework_recipe *r = malloc(sizeof *r);
    if (!r) return kl_fail_memory(err);
    *r = (framework_recipe){{find, compose, prepare, close_recipe}, o, options, NULL};
    *out = &r->recipe;
    return KL_OK;
}

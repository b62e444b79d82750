/* master.c: `kilter master`. */
#include <stdlib.h>

#include "cli/common.h"
#include "cli/live_page.h"
#include "cli/paddle_flags.h"
#include "cli/role_commands.h"
#include "data/dataset/pinned_data.h"
#include "job/job_dir.h"
#include "job/job_lock.h"
#include "master/process.h"
#include "storage/outage.h"

static const kl_help help = {
    "kilter master --out DIR [flags]",
    "Runs a job's master, which assigns the data and orders the steps. All the job's machines must share "
    "DIR.\n"
    "The first worker declares the job. Roles may start in any order, and a second master stands by.\n"
    "SIGTERM or Ctrl-C writes a checkpoint first; after SIGTERM a standby carries on.\n"
    "With -endpoints it runs Paddle's task queue instead: see kilter master -endpoints= -help.\n",
    "  kilter master --store etcd://etcd:2379/clicks --out /shared/job --servers 2 --listen 0.0.0.0\n",
};

typedef struct {
    kl_master_options role;
    const char *http, *strategy;
} master_settings;

#define AT(field) offsetof(master_settings, role.field)

static const kl_flag flags[] = {
    {"out", KL_FLAG_TEXT, AT(folder), "DIR", "the job's folder", 0, 0},
    KL_STORE_FLAG(AT(store)),
    KL_SERVERS_FLAG(AT(policy.servers)),
    KL_REPLICAS_FLAG(AT(policy.replicas)),
    {"workers", KL_FLAG_RANGE, AT(policy.workers), "N",
     "before its first step, wait up to 2s after the first worker for this many", 0, KL_MAX_WORKERS},
    KL_STRATEGY_FLAG(offsetof(master_settings, strategy)),
    KL_MIN_WORKERS_FLAG(AT(policy.min_workers)),
    KL_VERIFY_FLAG(AT(policy.verify)),
    KL_CHECKPOINT_FLAG(AT(policy.checkpoint_ms)),
    KL_TIMEOUT_FLAG(AT(policy.timeout_ms)),
    KL_LISTEN_FLAG(AT(listen)),
    KL_ADVERTISE_FLAG(AT(advertise)),
    KL_TLS_FLAG,
    KL_TRANSPORT_FLAG,
    KL_PAGE_FLAG(offsetof(master_settings, http)),
    {0},
};

/* The lock is tried first, so that no page is served for a folder in which `train` or `run` has another job.
 */
static kl_code open_page(const master_settings *given, kl_storage *storage, const atomic_bool *ready,
                         kl_routes **routes, kl_error *err) {
    const char *folder = given->role.folder;
    uint64_t id;
    kl_folder_lock lock = {0};
    if (kl_job_dir_create(storage, &id, err) || (!kl_this_launch() && kl_job_lock(folder, true, &lock, err)))
        return err->code;
    kl_job_unlock(&lock);
    return kl_serve_page(storage, given->http, ready, routes, err);
}

static kl_code serve(master_settings *given, kl_error *err) {
    static atomic_bool ready;
    kl_routes *routes = NULL;
    kl_storage storage;
    if (kl_storage_open(&storage, given->role.folder, err)) return kl_wrap(err, "KILTER_OUT");
    kl_outage_set_log(&kl_cli_log);
    if (given->role.policy.max_workers && !kl_this_launch())
        return kl_fail(err, KL_EINVAL, 0,
                       "--workers MIN:MAX needs kilter train or kilter run, which start the workers");
    if (!kl_this_launch() && !given->role.store && kl_job_check_conditional_writes(&storage, err))
        return err->code;
    if (!kl_this_launch() && kl_pins_clear_if_ended(given->role.folder, err)) return err->code;
    /* A supervisor serves one page for all its masters. */
    bool has_page = given->http || !kl_this_launch();
    if (has_page && open_page(given, &storage, &ready, &routes, err)) return err->code;
    kl_announce_page(routes, given->role.folder);
    given->role.url = routes ? kl_routes_url(routes) : has_page ? NULL : kl_environment("KILTER_URL");
    given->role.ready = &ready;
    kl_code rc = kl_master_serve(&given->role, err);
    kl_routes_close(routes);
    return rc;
}

kl_code kl_master_check_flags(const kl_strings *words, kl_error *err) {
    master_settings given = {0};
    return kl_role_parse_flags(&(kl_flag_group){"Flags", flags, &given, NULL}, words, err);
}

int kl_command_master(int argc, char **argv) {
    static const char *const paddle_flags[] = {
        "endpoints",        "port",           "ttl",       "task-timout-dur",
        "task-timeout-max", "chunk-per-task", "log-level", NULL};
    if (kl_paddle_is_meant(paddle_flags, argc, argv)) return kl_command_paddle_master(argc, argv, false);
    master_settings given = {.role = {.store = kl_environment("KILTER_STORE"),
                                      .folder = kl_environment("KILTER_OUT"),
                                      .log = kl_cli_log}};
    int status;
    if (!kl_cli_parse_flags(&help, &(kl_flag_group){"Flags", flags, &given, NULL}, argc, argv, &status))
        return status;
    const char *usual = kl_this_launch() ? kl_environment(KL_USUAL_SERVERS_VARIABLE) : NULL;
    if (usual) given.role.policy.usual_servers = (uint32_t)KL_MIN(strtoul(usual, NULL, 10), KL_MAX_SERVERS);
    given.role.stop = kl_cli_catch_stop();
    kl_error err;
    kl_code rc = given.role.folder
                     ? kl_policy_settle(&given.role.policy, given.strategy, &err)
                     : kl_fail(&err, KL_EINVAL, 0, "--out is missing: name a folder for the job");
    if (!rc) rc = serve(&given, &err);
    kl_strategy_free(&given.role.policy.strategy);
    if (rc) return kl_cli_fail(&err);
    return kl_role_exit_status(given.role.stop);
}

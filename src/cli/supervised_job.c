#include "cli/supervised_job.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/argv.h"
#include "base/clock.h"
#include "base/json.h"
#include "base/system_info.h"
#include "checkpoint/model_integrity.h"
#include "checkpoint/parent_choice.h"
#include "cli/live_page.h"
#include "client/cpu_affinity.h"
#include "data/dataset/pinned_data.h"
#include "job/job_dir.h"
#include "job/job_lock.h"
#include "job/local_folder.h"
#include "net/job_secret.h"
#include "net/loop.h"
#include "pserver/process.h"
#include "storage/outage.h"
#include "store/leader_record.h"
#include "supervisor/job_status.h"

enum {
    STORE_PATIENCE_MS = 10000,
    STORE_RETRY_MS = 200,
    CHECKPOINTS_PER_KILL = 4,
    SHORTEST_CHECKPOINT_MS = 20,
    VERIFYING_WORKERS = 3,
};

#define AT(field) offsetof(kl_supervised_job, field)

static const kl_flag place_flags[] = {
    {"out", KL_FLAG_TEXT, AT(out), "DIR",
     "the job's folder, or s3://BUCKET/PATH; the same command resumes the job in it", 0, 0},
    {"workers", KL_FLAG_RANGE, AT(policy.workers), "N|MIN:MAX",
     "processes that compute gradients (train: one a core, up to the slots; run: 1); of a range, as many as "
     "help",
     0, KL_MAX_WORKERS},
    {"hosts", KL_FLAG_TEXT, AT(host_list), "FILE|A,B",
     "run the workers and servers on these machines, over ssh: by default a worker for each slot or GPU, and "
     "a "
     "server on each. They must share DIR",
     0, 0},
    {0},
};
static const kl_flag server_count_flags[] = {KL_SERVERS_FLAG(AT(policy.servers)), {0}};
static const kl_flag environment_flags[] = {
    KL_SERVER_MEMORY_FLAG(AT(server_memory_bytes)), KL_STORE_FLAG(AT(store)), KL_TLS_FLAG, {0}};
static const kl_flag placement_flags[] = {KL_REPLICAS_FLAG(AT(policy.replicas)),
                                          KL_MIN_WORKERS_FLAG(AT(policy.min_workers)),
                                          KL_STRATEGY_FLAG(AT(strategy)),
                                          {0}};
static const kl_flag transport_flags[] = {KL_TRANSPORT_FLAG, {0}};
static const kl_flag fault_flags[] = {KL_CHECKPOINT_FLAG(AT(policy.checkpoint_ms)),
                                      KL_TIMEOUT_FLAG(AT(policy.timeout_ms)),
                                      KL_VERIFY_FLAG(AT(policy.verify)),
                                      {0}};

static const kl_flag supervisor_flags[] = {
    {"chaos", KL_FLAG_DURATION, AT(chaos_ms), "2s", "kill a random process of the job this often", 1, 0},
    KL_PAGE_FLAG(AT(http)),
    {"json", KL_FLAG_SWITCH, AT(json), NULL, "print the result as one line of JSON", 0, 0},
    {"quiet", KL_FLAG_SWITCH, AT(quiet), NULL, "show no progress", 0, 0},
    {0},
};

void kl_supervised_job_init(kl_supervised_job *job, kl_flag_group groups[KL_LOCAL_FLAG_GROUPS]) {
    *job = (kl_supervised_job){.policy.workers = KL_WORKERS_NOT_GIVEN, .permissions = KL_UNRESTRICTED};
    groups[0] = (kl_flag_group){"Where it runs", place_flags, job, NULL};
    groups[1] = (kl_flag_group){NULL, server_count_flags, job, &job->master_flags};
    groups[2] = (kl_flag_group){NULL, environment_flags, job, NULL};
    groups[3] = (kl_flag_group){NULL, placement_flags, job, &job->master_flags};
    groups[4] = (kl_flag_group){NULL, transport_flags, job, NULL};
    groups[5] = (kl_flag_group){"Faults and output", fault_flags, job, &job->master_flags};
    groups[6] = (kl_flag_group){NULL, supervisor_flags, job, NULL};
}

static kl_code reach_store(const char *url, kl_error *err) {
    kl_store *store;
    kl_leader_record record;
    if (kl_store_open(url, NULL, KL_DEFAULT_JOB_NAME, &store, err)) return kl_wrap(err, "--store");
    kl_code rc;
    for (uint64_t end_ms = kl_now_ms() + STORE_PATIENCE_MS;; kl_sleep_ms(STORE_RETRY_MS)) {
        rc = kl_leader_record_get(store, KL_LEADER_KEY, &record, err);
        if (rc != KL_EUNAVAILABLE || kl_now_ms() >= end_ms) break;
    }
    kl_store_close(store);
    if (rc != KL_EUNAVAILABLE) return rc;
    return kl_fail(err, rc, 0, "--store cannot be reached after %d s (%s): start it, or leave --store out",
                   STORE_PATIENCE_MS / 1000, err->text);
}

uint32_t kl_supervised_job_least_workers(const kl_supervised_job *job) {
    return KL_MAX(job->policy.min_workers, job->policy.verify > 0 ? VERIFYING_WORKERS : 1);
}

/* The defaults are those of `kilter plan --hosts`. */
static kl_code read_hosts(kl_supervised_job *job, kl_error *err) {
    if (kl_hosts_read(job->host_list, &job->hosts, err)) return kl_wrap(err, "--hosts");
    kl_host_assignment host_assignment = {0};
    kl_code rc = kl_hosts_assign(&job->hosts, 0, 0, &host_assignment) ? KL_OK : kl_fail_memory(err);
    job->policy.usual_servers = (uint32_t)host_assignment.servers.count;
    if (job->policy.workers == KL_WORKERS_NOT_GIVEN)
        job->policy.workers = KL_MAX((uint32_t)KL_MIN(host_assignment.workers.count, KL_MAX_WORKERS),
                                     kl_supervised_job_least_workers(job));
    kl_host_assignment_free(&host_assignment);
    return rc;
}

static kl_code prepare_bucket(kl_supervised_job *job, kl_error *err) {
    if (job->host_list)
        return kl_fail(
            err, KL_EINVAL, 0,
            "--hosts needs an --out that the hosts have mounted: for a bucket, start kilter master, "
            "pserver and worker on them instead");
    kl_outage_set_log(&kl_cli_log);
    if (!job->store && kl_job_check_conditional_writes(&job->storage, err)) return err->code;
    return kl_job_local_folder_make(job->out, err);
}

/* The spec, the model and the logs hold names and metrics from the data, so a new folder is closed to those
 * who cannot read that or the parent, before anything is put in it. */
static kl_code make_folder(kl_supervised_job *job, kl_error *err) {
    if (kl_storage_is_remote(&job->storage)) return prepare_bucket(job, err);
    if (!access(job->out, F_OK)) return KL_OK;
    kl_path model = kl_path_of("%s%s", kl_json_get_text(job->parent, "path"),
                               json_object_get(job->parent, "checkpoint") ? "/" KL_SPEC_FILE : "");
    kl_strings files = {.at = (char *[]){model.text}, .count = 1};
    if (job->parent) kl_permissions_narrow(&job->permissions, &files, job->out);
    if (job->permissions.readers == KL_READERS_EVERYONE) return KL_OK;
    if (kl_fs_make_folders(job->out, err))
        return kl_fail(err, KL_EIO, 0, "cannot write to %s (%s): choose another --out", job->out,
                       strerror(err->os_errno));
    if (!kl_permissions_apply(job->permissions, job->out, err)) return KL_OK;
    rmdir(job->out);
    return err->code;
}

kl_code kl_supervised_job_open(kl_supervised_job *job, kl_error *err) {
    if (!job->out)
        return kl_fail(err, KL_EINVAL, 0, "--out is missing: name a folder for the job, such as --out job");
    if (job->host_list && read_hosts(job, err)) return err->code;
    /* A paused job is never timed, so its range would never grow. */
    uint32_t needed = KL_MIN(kl_supervised_job_least_workers(job), job->policy.max_workers);
    job->policy.workers = KL_MAX(job->policy.workers, needed);
    if (kl_policy_settle(&job->policy, job->strategy, err)) return err->code;
    if (job->policy.verify > 0 && job->policy.workers && job->policy.workers < VERIFYING_WORKERS)
        return kl_fail(err, KL_EINVAL, 0,
                       "--verify needs --workers 3 or more: two to compare, and one to decide");
    kl_access access;
    if (kl_access_from_environment(&access, err) || kl_transport_from_environment(&(bool){false}, err) ||
        (job->store && reach_store(job->store, err)) || kl_storage_open(&job->storage, job->out, err) ||
        make_folder(job, err) || kl_job_dir_create(&job->storage, &job->id, err))
        return err->code;
    if (kl_job_lock(job->out, false, &job->lock, err) || kl_pins_clear(job->out, err)) return err->code;
    /* A bucket that cannot keep the secret is refused now, and not once the data has been read. */
    if (kl_storage_is_remote(&job->storage) && kl_access_of_job(job->out, job->id, true, &access, err))
        return err->code;
    /* The file is copied, since a later master must read the same strategy. */
    kl_path copy = kl_path_of("%s/" KL_STRATEGY_FILE, kl_job_local_folder(job->out).text);
    if (job->policy.strategy.file && kl_strategy_copy(&job->policy.strategy, copy.text, err))
        return err->code;
    return kl_serve_page(&job->storage, job->http, NULL, &job->routes, err);
}

/* Unless the URL names the job, its id does, so that any number of jobs can share one etcd. */
static kl_path store_url(const kl_supervised_job *job) {
    if (*kl_store_url_name(job->store)) return kl_path_of("%s", job->store);
    return kl_path_of("%s%s%016" PRIx64, job->store, job->store[strlen(job->store) - 1] == '/' ? "" : "/",
                      job->id);
}

static bool plan_environment(const kl_supervised_job *job, const char *folder, bool own, uint32_t threads,
                             kl_strings *changes) {
    static const char *const thread_counts[] = {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"};
    bool fills_host = !job->host_list && threads == 1 && job->policy.workers > 1 &&
                      job->policy.workers == kl_usable_cores();
    bool fits =
        kl_argv_add(changes, KL_FULL_HOST_VARIABLE "=%s", fills_host ? "1" : "") &&
        kl_argv_add(changes, "KILTER_OUT=%s", folder) && kl_argv_add(changes, "PYTHONUNBUFFERED=1") &&
        kl_argv_add(changes, "KILTER_PARENT_PID") &&
        kl_argv_add(changes, KL_FROM_VARIABLE "=%s", kl_json_get_text(job->parent, "path")) &&
        kl_argv_add(changes, KL_USUAL_SERVERS_VARIABLE "=%u", job->policy.usual_servers) &&
        kl_argv_add(changes, "KILTER_URL=%s", job->routes ? kl_routes_url(job->routes) : "") &&
        kl_argv_add(changes, KL_HOST_MEMORY_VARIABLE "=%" PRIu64, kl_default_server_memory()) &&
        (!job->server_memory_bytes ||
         kl_argv_add(changes, KL_SERVER_MEMORY_VARIABLE "=%" PRIu64, job->server_memory_bytes)) &&
        (job->store ? kl_argv_add(changes, "KILTER_STORE=%s", store_url(job).text)
                    : kl_argv_add(changes, "KILTER_STORE")) &&
        (own ? kl_argv_add(changes, "KILTER_THREADS") : kl_argv_add(changes, "KILTER_THREADS=%u", threads));
    for (size_t i = 0; i < KL_COUNT(thread_counts); i++)
        fits = fits && kl_argv_add(changes, "%s=%u", thread_counts[i], threads);
    return fits;
}

/* A master gets the user's flags as they were typed, and then those that only the supervisor can work out. Of
 * two values for one flag, the later wins. */
static bool plan_master(const kl_supervised_job *job, const char *folder, kl_strings *argv) {
    const kl_policy *policy = &job->policy;
    uint64_t checkpoint_ms =
        KL_MIN(KL_MAX(job->chaos_ms / CHECKPOINTS_PER_KILL, SHORTEST_CHECKPOINT_MS), 30000);
    bool fits = kl_argv_extend(argv, &job->master_flags) &&
                kl_argv_add(argv, policy->max_workers ? "--workers=%u:%u" : "--workers=%u", policy->workers,
                            policy->max_workers);
    if (policy->strategy.file)
        fits &= kl_argv_add(argv, "--strategy=%s/" KL_STRATEGY_FILE, kl_job_local_folder(folder).text);
    if (job->chaos_ms && !policy->checkpoint_ms)
        fits &= kl_argv_add(argv, "--checkpoint-interval=%" PRIu64 "ms", checkpoint_ms);
    return fits;
}

static bool plan_commands(const kl_supervised_job *job, const char *program, const char *folder,
                          const kl_strings *worker, bool own, kl_strings argv[3]) {
    bool fits = true;
    for (kl_role role = KL_WORKER; role <= KL_MASTER; role++)
        if (own || role != KL_WORKER)
            fits = fits && kl_strings_add(&argv[role], program) &&
                   kl_strings_add(&argv[role], kl_role_name(role));
    return fits && kl_argv_extend(&argv[KL_WORKER], worker) && plan_master(job, folder, &argv[KL_MASTER]);
}

kl_code kl_supervised_job_run(kl_supervised_job *job, const kl_strings *worker, bool own, uint32_t threads,
                              kl_error *err) {
    kl_path program, folder = job->storage.url;
    if (!realpath("/proc/self/exe", program.text) ||
        (!kl_storage_is_remote(&job->storage) && !realpath(job->out, folder.text)))
        return kl_fail(err, KL_EIO, errno, "find this program and %s", job->out);
    kl_storage absolute; /* The processes may run in other working folders. */
    if (kl_storage_open(&absolute, folder.text, err) || kl_model_repair(&job->storage, &kl_cli_log, err))
        return err->code;
    const char *parent = kl_environment("KILTER_PARENT_PID");
    kl_progress_begin(&job->progress, &job->storage, job->quiet);
    bool done = job->was_done = kl_job_dir_is_done(&job->storage);
    if (done && !parent) /* Under a script, the client library says it. */
        kl_logf(&kl_cli_log,
                "the job in %s is already done, so nothing is trained: to train again, choose another --out",
                job->out);
    if (!done && !job->quiet) kl_announce_page(job->routes, job->out);
    if (!done && !job->quiet && kl_storage_is_remote(&absolute))
        kl_logf(&kl_cli_log, "logs: %s/logs", kl_job_local_folder(job->out).text);
    kl_path store = job->store ? store_url(job) : (kl_path){""};
    kl_supervision plan = {.storage = &absolute,
                           .lock = &job->lock,
                           .job_id = job->id,
                           .counts = {[KL_WORKER] = job->policy.workers,
                                      [KL_PSERVER] = job->policy.servers,
                                      [KL_MASTER] = job->policy.replicas > 1 ? 2 : 1},
                           .own_workers = own,
                           .chaos_ms = job->chaos_ms,
                           .parent = parent ? (pid_t)strtol(parent, NULL, 10) : 0,
                           .hosts = job->host_list ? &job->hosts : NULL,
                           .program = program.text,
                           .store = job->store ? store.text : NULL,
                           .timeout_ms = job->policy.timeout_ms,
                           .log = {kl_progress_say, &job->progress},
                           .context = &job->progress,
                           .line = kl_progress_output,
                           .progress = kl_progress_update};
    bool planned = plan_environment(job, folder.text, own, threads, &plan.environment) &&
                   plan_commands(job, program.text, folder.text, worker, own, plan.argv);
    kl_code rc = planned ? kl_supervise(&plan, &job->supervised, err) : kl_fail_memory(err);
    kl_progress_end(&job->progress);
    for (size_t role = 0; role < KL_COUNT(plan.argv); role++) kl_strings_free(&plan.argv[role]);
    kl_strings_free(&plan.environment);
    return rc;
}

kl_code kl_supervised_job_result(kl_supervised_job *job, json_t **out, kl_error *err) {
    if (kl_storage_get_json(&job->storage, KL_RESULT_FILE, out, err)) return err->code;
    const uint32_t *restarts = job->supervised.restarts;
    json_object_set_new(*out, "restarts",
                        json_pack("{sI sI sI}", "master", (json_int_t)restarts[KL_MASTER], "pserver",
                                  (json_int_t)restarts[KL_PSERVER], "worker",
                                  (json_int_t)restarts[KL_WORKER]));
    return KL_OK;
}

static void print_result(const kl_supervised_job *job, const json_t *result) {
    double seconds = kl_json_get_real(result, "train_seconds");
    size_t recoveries = json_array_size(json_object_get(result, "recoveries"));
    long long skipped = kl_json_get_integer(result, "skipped_steps");
    kl_buf mishaps = {0};
    if (recoveries) kl_buf_printf(&mishaps, ", %zu recover%s", recoveries, recoveries == 1 ? "y" : "ies");
    if (skipped) kl_buf_printf(&mishaps, ", %lld skipped", skipped);
    kl_cli_print(
        "done:  %lld steps, %lld samples in %.1f s%s", (long long)kl_json_get_integer(result, "steps"),
        (long long)kl_json_get_integer(result, "samples"), seconds, mishaps.size ? (char *)mishaps.data : "");
    kl_buf_free(&mishaps);
    long long best = kl_json_get_integer(result, "best_step");
    if (best)
        kl_cli_print("best:  step %lld, by the validation's %s%s", best, kl_json_get_text(result, "monitor"),
                     json_is_true(json_object_get(result, "stopped_early")) ? "; the job stopped early" : "");
    static const char *const sets[] = {"train", "valid", "test"};
    for (size_t i = 0; i < KL_COUNT(sets); i++) {
        kl_buf metrics = {0};
        kl_describe_metrics(json_object_get(result, sets[i]), "", &metrics);
        if (metrics.size && !metrics.failed)
            kl_cli_print("%s:%*s%s", sets[i], 5 - (int)strlen(sets[i]), "", (char *)metrics.data + 1);
        kl_buf_free(&metrics);
    }
    kl_cli_print("model: %s/" KL_MODEL_FILE " (sha256 %.16s)",
                 kl_is_bucket_url(job->out) ? job->storage.url.text : job->out,
                 kl_json_get_text(result, "model_sha256"));
}

static int report_stop(kl_supervised_job *job) {
    json_t *status;
    kl_status_now(&job->storage, &status, &(kl_error){0});
    long long step = kl_json_get_integer(status, "checkpoint_step");
    if (kl_job_dir_is_done(&job->storage))
        kl_logf(&kl_cli_log, "stopped after the job was done");
    else if (step < kl_json_get_integer(status, "step"))
        kl_logf(&kl_cli_log,
                "stopped at step %lld with no new checkpoint: the same command resumes from step %lld",
                (long long)kl_json_get_integer(status, "step"), step);
    else if (step)
        kl_logf(&kl_cli_log, "stopped with a checkpoint of step %lld: the same command resumes the job",
                step);
    else
        kl_logf(&kl_cli_log, "stopped: the same command resumes the job");
    if (job->json) kl_cli_print_json(json_pack("{ss sI}", "state", "stopped", "steps", (json_int_t)step));
    json_decref(status);
    return 128 + job->supervised.signal;
}

int kl_supervised_job_close(kl_supervised_job *job, kl_code code, const kl_error *err, const json_t *result) {
    int status = KL_EXIT_DONE;
    if (code) {
        kl_logf(&(kl_log){kl_progress_fail, &job->progress}, "%s%.*s", err->text, (int)job->advice.size,
                job->advice.size ? (char *)job->advice.data : "");
        if (job->json && job->progress.storage)
            kl_cli_print_json(json_pack("{ss so}", "state", "failed", "error", kl_json_text(err->text)));
        status = job->supervised.signal ? 128 + job->supervised.signal : kl_cli_exit_status(err);
    } else if (job->supervised.signal) {
        status = report_stop(job);
    } else if (job->json) {
        kl_cli_print_json(json_deep_copy(result));
    } else if (job->policy.workers || !job->quiet) {
        print_result(job, result);
    }
    kl_job_unlock(&job->lock);
    kl_buf_free(&job->advice);
    kl_hosts_free(&job->hosts);
    kl_strategy_free(&job->policy.strategy);
    kl_routes_close(job->routes);
    return status;
}

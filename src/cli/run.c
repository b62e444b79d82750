/* run.c: `kilter run`: the user's own worker, under a supervisor. */
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/system_info.h"
#include "checkpoint/parent_choice.h"
#include "cli/continue_command.h"
#include "cli/supervised_job.h"
#include "job/describe_slot.h"
#include "job/job_dir.h"

static const kl_help help = {
    "kilter run --out DIR [flags] -- COMMAND...",
    "Runs COMMAND as the workers of a job, with a master and servers, and replaces any that are killed. A "
    "worker that\n"
    "exits with an error fails the job. Their output is labelled, and kept in DIR/logs. Run again, it "
    "resumes.\n"
    "With --workers 0 and no command, it waits for workers that are started with KILTER_OUT=DIR.\n",
    "  kilter run --workers 4 --out job -- python train.py\n"
    "  kilter run --workers 2 --servers 2 --chaos 5s --out job -- ./trainer data.bin\n",
};

typedef struct {
    const char *from;
    uint32_t threads;
} worker_settings;

static const kl_flag worker_flags[] = {
    {"from", KL_FLAG_TEXT, offsetof(worker_settings, from), "JOB",
     "start from a finished job's weights, tables and optimizer state, or from a model file", 0, 0},
    {"threads", KL_FLAG_U32, offsetof(worker_settings, threads), "N",
     "compute threads in each worker; part of the job, since it decides the last bits (default 1)", 1, 1024},
    {0},
};

static void name_poison(kl_supervised_job *job, kl_error *err) {
    kl_spec *spec;
    kl_error ignored;
    kl_job_dir_read_spec(&job->storage, &spec, &ignored);
    const kl_supervised *ended = &job->supervised;
    if (spec)
        kl_error_set(err, err->code, 0, "%s%s", err->text,
                     kl_name_records(&spec->job, (uint64_t)ended->poison.step, ended->poison.stride,
                                     ended->poison.slot)
                         .text);
    kl_spec_free(spec);
}

/* The period that ended with the job's model: the best one, or else the last. */
static uint32_t model_period(const json_t *result) {
    static const char *const names[] = {"best_period", "best_epoch", "period", "epochs"};
    size_t i = 0;
    while (i + 1 < KL_COUNT(names) && !json_object_get(result, names[i])) i++;
    return (uint32_t)kl_json_get_integer(result, names[i]);
}

static kl_code add_metrics(kl_supervised_job *job, json_t *result, kl_error *err) {
    json_t *record;
    kl_code rc = kl_job_dir_read_epoch(&job->storage, model_period(result), &record, err);
    if (rc && rc != KL_ENOTFOUND) /* A job that neither evaluates nor logs has no such record. */
        return kl_fail(err, rc, 0, "%s: put it back, or delete it for a result without its metrics",
                       err->text);
    json_t *train = json_pack("{sO?}", "loss", json_object_get(record ? record : result, "loss")),
           *test = json_object();
    json_object_update(train, json_object_get(record, "train"));
    json_object_update(test, json_object_get(record, "test"));
    json_object_set_new(result, "train", train);
    json_object_set_new(result, "test", test);
    json_decref(record);
    return KL_OK;
}

/* Python orders a set of strings by a hash that it seeds anew in each process. Workers that number their
 * classes or words from a set would disagree, so all of them inherit one seed. */
static kl_code fix_hash_seed(kl_error *err) {
    const char *seed = kl_environment("PYTHONHASHSEED");
    if (seed && !seed[strspn(seed, "0123456789")]) return KL_OK;
    if (seed)
        kl_logf(&kl_cli_log,
                "PYTHONHASHSEED is not a number: the workers get 0, since they must all hash alike");
    return setenv("PYTHONHASHSEED", "0", 1) ? kl_fail_memory(err) : KL_OK;
}

static kl_code run(kl_supervised_job *job, const kl_arguments *arguments, uint32_t threads, json_t **result,
                   kl_error *err) {
    const kl_strings *command = &arguments->operands;
    if (job->policy.workers == KL_WORKERS_NOT_GIVEN && !job->host_list)
        job->policy.workers = kl_supervised_job_least_workers(job);
    if (arguments->before_dashes || !job->policy.workers != !command->count)
        return kl_fail(
            err, KL_EINVAL, 0,
            job->policy.workers
                ? "put the worker's command after --, as in: kilter run --out job -- python train.py"
                : "--workers 0 takes no command");
    if ((command->count && fix_hash_seed(err)) || kl_supervised_job_open(job, err)) return err->code;
    kl_code rc = kl_supervised_job_run(job, command, false, threads, err);
    if (rc && job->supervised.poison.step > 0) name_poison(job, err);
    if (rc || job->supervised.signal) return rc;
    if (kl_supervised_job_result(job, result, err)) return err->code;
    return add_metrics(job, *result, err);
}

int kl_command_run(int argc, char **argv) {
    worker_settings settings = {.from = kl_environment(KL_FROM_VARIABLE), .threads = 1};
    kl_supervised_job job;
    kl_flag_group groups[KL_LOCAL_FLAG_GROUPS + 1] = {
        [KL_LOCAL_FLAG_GROUPS] = {"Workers", worker_flags, &settings, NULL}};
    kl_supervised_job_init(&job, groups);
    kl_arguments arguments;
    int status;
    if (kl_cli_parse(&help, groups, KL_COUNT(groups), argc, argv, &arguments, &status)) {
        kl_error err;
        json_t *result = NULL, *parent = NULL;
        kl_code rc = settings.from ? kl_parent_choose(settings.from, job.out, true, &parent, &err) : KL_OK;
        job.parent = parent;
        if (!rc) rc = run(&job, &arguments, settings.threads, &result, &err);
        if (rc && job.was_done && !result && arguments.operands.count) {
            kl_buf_printf(
                &job.advice,
                ". The job in %s is done. If you changed its data or length, to go on from its model, run: ",
                job.out);
            kl_continue_command(&(kl_continuation){"run", argc, argv, .out = job.out}, &job.advice);
        }
        json_decref(parent);
        status = kl_supervised_job_close(&job, rc, &err, result);
        json_decref(result);
    }
    kl_strings_free(&job.master_flags);
    kl_strings_free(&arguments.operands);
    return status;
}

/* train.c: `kilter train`: a built-in model, under a supervisor. */
#include <string.h>
#include <unistd.h>

#include "base/argv.h"
#include "base/json.h"
#include "base/system_info.h"
#include "cli/continue_command.h"
#include "cli/supervised_job.h"
#include "cli/train_flags.h"
#include "client/spec_check.h"
#include "data/dataset/pinned_data.h"
#include "job/job_dir.h"
#include "job/sampler.h"
#include "models/parent_options.h"
#include "models/trainer.h"

static const kl_help help = {
    "kilter train DATA... --model M --out DIR [flags]",
    "Trains a built-in model. It starts a master, servers and workers on this machine or on --hosts, and\n"
    "replaces any that die. Run again, it resumes: the flags from \"Where it runs\" on may change, and the\n"
    "model will be the same.\n",
    "  kilter train houses.csv --model linear --label price --out job\n"
    "  kilter train clicks.csv.gz --model deepfm --label click --test later.csv --workers 4 --out job\n"
    "  kilter train images-idx3.gz --label labels-idx1.gz --model mlp --hidden 256,128 --chaos 2s --out "
    "job\n"
    "  kilter train tuesday.csv --from monday --out tuesday\n",
};

static bool differ_in(const kl_spec *a, const kl_spec *b, const char *setting) {
    return strcmp(kl_json_get_text(json_object_get(a->json, "settings"), setting),
                  kl_json_get_text(json_object_get(b->json, "settings"), setting)) != 0;
}

/* On the same data, a longer job was meant to add only the epochs or steps that the finished one lacks. */
static void suggest_continuing(kl_supervised_job *job, const kl_spec *stored, const kl_spec *declared,
                               const kl_train_options *options, kl_continuation *typed) {
    static const char *const architecture[] = {"--model", "--task", "--hidden", "--dim"};
    for (size_t i = 0; i < KL_COUNT(architecture); i++)
        if (differ_in(stored, declared, architecture[i])) return;
    json_t *result;
    if (kl_storage_get_json(&job->storage, KL_RESULT_FILE, &result, &(kl_error){0})) return;
    uint64_t epochs = (uint64_t)kl_json_get_integer(result, "epochs"),
             steps = (uint64_t)kl_json_get_integer(result, "steps") / kl_sampler_step_commits(&stored->job);
    json_decref(result);
    if (!differ_in(stored, declared, "data")) {
        typed->epochs = options->epochs > epochs ? options->epochs - epochs : 0;
        typed->max_steps = options->max_steps > steps ? options->max_steps - steps : 0;
    }
    kl_buf_printf(&job->advice, ". To go on from its model, run: ");
    kl_continue_command(typed, &job->advice);
}

static kl_code check_folder(kl_supervised_job *job, const kl_spec *declared, const kl_train_options *options,
                            kl_continuation *typed, kl_error *err) {
    kl_spec *stored;
    kl_code rc = kl_job_dir_read_spec(&job->storage, &stored, err);
    if (stored && kl_spec_match(stored, declared->text, err)) {
        rc = kl_job_dir_explain_conflict(job->out, err);
        if (differ_in(stored, declared, "data"))
            rc = kl_fail(
                err, rc, 0,
                "%s. The checksum changes when the data files have changed, and --label, --ignore and "
                "--categorical change it too",
                err->text);
        suggest_continuing(job, stored, declared, options, typed);
    }
    kl_spec_free(stored);
    return rc;
}

/* Declares the job as its workers will, so that other data or settings are refused before anything starts. */
static kl_code check_job(kl_supervised_job *job, kl_trainer *trainer, const kl_train_options *options,
                         kl_continuation *typed, kl_error *err) {
    kl_client *client;
    const kl_spec *declared;
    if (kl_trainer_declare(trainer, &(kl_client_options){0}, &client, err)) return err->code;
    if (job->policy.workers == KL_WORKERS_NOT_GIVEN)
        job->policy.workers = KL_MAX(KL_MIN(kl_usable_cores(), kl_client_job(client)->slots),
                                     kl_supervised_job_least_workers(job));
    kl_code rc = kl_client_spec(client, &declared, err);
    if (!rc) rc = check_folder(job, declared, options, typed, err);
    kl_client_close(client);
    return rc;
}

static kl_code run_job(kl_supervised_job *job, kl_trainer *trainer, const kl_train_options *options,
                       kl_strings *arguments, kl_error *err) {
    /* The later of two flags wins, and this one has its links resolved. */
    bool fits =
        (!job->parent || kl_argv_add(arguments, "--from=%s", kl_json_get_text(job->parent, "path"))) &&
        kl_strings_add(arguments, "--") && kl_argv_extend(arguments, &options->paths);
    kl_code rc = fits ? kl_supervised_job_run(job, arguments, true, KL_MAX(options->threads, 1), err)
                      : kl_fail_memory(err);
    kl_poison_slot poison = job->supervised.poison;
    if (!rc || !poison.step) return rc;
    kl_buf records = {0};
    kl_trainer_describe_slot(trainer, (uint64_t)poison.step, poison.stride, poison.slot, &records);
    rc = kl_fail(err, rc, 0, "%s: it holds %.*s", err->text, (int)records.size, (char *)records.data);
    kl_buf_free(&records);
    return rc;
}

/* The job's files would lie among the data, and readers of the folders above would pass over all of it. */
static kl_code check_data_is_apart(const char *out, const kl_strings *paths, kl_error *err) {
    kl_storage bucket;
    if (!out || !kl_is_bucket_url(out)) return KL_OK;
    if (kl_storage_open(&bucket, out, err)) return err->code;
    kl_path top = kl_storage_name(&bucket, "");
    for (size_t i = 0; i < paths->count; i++)
        if (!strncmp(kl_path_of("%s/", paths->at[i]).text, top.text, strlen(top.text)))
            return kl_fail(err, KL_EINVAL, 0, "--out: %s holds the data; give the job a prefix of its own",
                           out);
    return KL_OK;
}

static kl_code open_job(kl_supervised_job *job, const kl_train_options *options, kl_error *err) {
    if (check_data_is_apart(job->out, &options->paths, err)) return err->code;
    job->parent = options->parent;
    bool is_new = job->out && access(job->out, F_OK);
    if (is_new && kl_train_permissions(options, job->out, &job->permissions, err)) return err->code;
    return kl_supervised_job_open(job, err);
}

/* The master wrote the result before the model could be measured. */
static kl_code store_figures(kl_supervised_job *job, json_t *result, kl_error *err) {
    const json_t *curves = json_object_get(result, "curves");
    if (curves ? kl_storage_put_json(&job->storage, KL_CURVES_FILE, curves, KL_PUT_REPORT, err)
               : kl_storage_remove(&job->storage, KL_CURVES_FILE, err))
        return err->code;
    json_object_del(result, "curves");
    json_t *lasting = json_copy(result);
    if (!lasting) return kl_fail_memory(err);
    json_object_del(lasting, "restarts"); /* They are of this run alone. */
    kl_code rc = kl_storage_put_json(&job->storage, KL_RESULT_FILE, lasting, KL_PUT_DURABLE, err);
    json_decref(lasting);
    return rc;
}

/* kl_fs_list sorts its names. A file that cannot be removed only takes room. */
static void remove_new_files(const char *folder, const kl_strings *before) {
    kl_strings now = {0};
    kl_error ignored;
    kl_fs_list(folder, &now, &ignored);
    for (size_t i = 0, known = 0; i < now.count; i++) {
        while (known < before->count && strcmp(before->at[known], now.at[i]) < 0) known++;
        if (known == before->count || strcmp(before->at[known], now.at[i]) != 0)
            kl_fs_remove_tree(kl_path_of("%s/%s", folder, now.at[i]).text, &ignored);
    }
    kl_strings_free(&now);
}

/* The data must be parsed to be compared with the job's. If the folder's job refuses it, the parsed copy is
 * removed again. A folder with no job yet keeps it, for the corrected command. The caller closes *trainer,
 * also after a failure. */
static kl_code open_trainer(kl_supervised_job *job, const kl_train_options *options, kl_continuation *typed,
                            kl_trainer **trainer, kl_error *err) {
    kl_path cache = kl_job_data_folder(job->out);
    kl_strings before = {0};
    kl_spec *stored = NULL;
    kl_error ignored;
    kl_job_dir_read_spec(&job->storage, &stored, &ignored);
    kl_code listed = kl_fs_list(cache.text, &before, &ignored);
    kl_code rc = kl_trainer_open(options, job->out, true, &kl_cli_log, trainer, err);
    if (!rc) rc = check_job(job, *trainer, options, typed, err);
    if (rc && stored && (!listed || listed == KL_ENOTFOUND)) remove_new_files(cache.text, &before);
    kl_spec_free(stored);
    kl_strings_free(&before);
    return rc;
}

static kl_code train(kl_supervised_job *job, kl_train_options *options, kl_strings *arguments,
                     kl_continuation *typed, json_t **result, kl_error *err) {
    kl_trainer *trainer;
    if (!job->policy.workers) return kl_fail(err, KL_EINVAL, 0, "--workers must be at least 1");
    if (kl_parent_options_find(options, job->out, true, err) || kl_train_options_check(options, err) ||
        open_job(job, options, err))
        return kl_error_code(err);
    kl_code rc = open_trainer(job, options, typed, &trainer, err);
    if (!rc) rc = kl_trainer_pin_data(trainer, err);
    if (!rc) rc = run_job(job, trainer, options, arguments, err);
    bool done = !rc && !job->supervised.signal;
    if (done) rc = kl_supervised_job_result(job, result, err);
    if (done && !rc) rc = kl_trainer_measure(trainer, job->out, *result, err);
    if (done && !rc) rc = store_figures(job, *result, err);
    kl_trainer_close(trainer);
    return rc;
}

int kl_command_train(int argc, char **argv) {
    kl_train_options options = kl_train_options_empty();
    kl_strings worker_arguments = {0};
    kl_supervised_job job;
    kl_flag_group groups[KL_TRAIN_FLAG_GROUPS + KL_LOCAL_FLAG_GROUPS];
    kl_train_flag_groups(&options, &worker_arguments, groups);
    kl_supervised_job_init(&job, groups + KL_TRAIN_FLAG_GROUPS);
    kl_arguments arguments;
    int status;
    bool parsed = kl_cli_parse(&help, groups, KL_COUNT(groups), argc, argv, &arguments, &status);
    options.paths = arguments.operands;
    if (parsed) {
        kl_error err;
        json_t *result = NULL;
        kl_code rc = train(&job, &options, &worker_arguments,
                           &(kl_continuation){"train", argc, argv, .out = job.out}, &result, &err);
        status = kl_supervised_job_close(&job, rc, &err, result);
        json_decref(result);
    }
    kl_strings_free(&job.master_flags);
    kl_strings_free(&worker_arguments);
    kl_train_options_free(&options);
    return status;
}

#include "models/trainer.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/argv.h"
#include "base/json.h"
#include "data/dataset/dataset.h"
#include "data/formats/file_list.h"
#include "data/formats/input.h"
#include "job/optimizer_settings.h"
#include "job/sampler.h"
#include "models/cross_validation.h"
#include "models/evaluate.h"
#include "models/predictor.h"
#include "models/role_checks.h"
#include "models/stored_job.h"
#include "models/warm_start.h"

struct kl_trainer {
    kl_train_options options; /* They are a copy of the given ones, and borrow from those. */
    kl_spec *stored;          /* NULL unless the job has begun. */
    kl_log log;
    kl_strings held_out; /* The paths of the test and validation files. */
    kl_data *data;
    kl_data *valid; /* NULL unless --valid names files. */
    kl_data *test;  /* NULL unless this process measures it. */
    kl_hyperparams params;
    kl_features features;
    kl_parent_inputs parent_inputs;
    kl_sparse_scaler sparse_scaler;
    kl_learner learner;
    json_t *folds; /* What cross-validation found, or NULL. */
};

static kl_code check_other_files(const kl_data_options *files, const char *flag, kl_error *err) {
    if (kl_data_check(files, err)) return kl_wrap(err, "%s", flag);
    if (!files->label) return KL_OK;
    kl_input input;
    kl_code rc = kl_input_resolve(files, NULL, &input, err);
    if (!rc && !input.label_files.count)
        rc = kl_fail(err, KL_EINVAL, 0,
                     "%s-label is for IDX images, which %s does not hold; leave it out, and give the "
                     "file a label column like the training data's",
                     flag, input.files.at[0]);
    kl_input_free(&input);
    return rc;
}

/* The test and validation files may lie in a folder of training data. `files` borrows their `paths`, which
 * the caller frees. Returns false if out of memory. */
static bool leave_out_others(const kl_train_options *options, kl_strings *paths, kl_data_options *files) {
    bool fits = kl_argv_extend(paths, &options->test_paths) &&
                (!kl_validation_has_files(options) || kl_argv_extend(paths, &options->valid));
    files->exclude = (const char *const *)paths->at;
    files->exclude_count = paths->count;
    return fits;
}

/* Validation files stay in the training data if no other file would be left, and if they hold IDX images. */
static kl_code check_valid_is_unseen(const kl_train_options *options, kl_error *err) {
    kl_data_options train = kl_train_data(options), valid = kl_validation_data(options);
    kl_strings others = {0}, shared = {0};
    kl_input input = {0};
    kl_code rc = leave_out_others(options, &others, &train) ? kl_input_resolve(&train, NULL, &input, err)
                                                            : kl_fail_memory(err);
    /* The empty name matches no file, so that all the real ones can be taken out. */
    if (!rc && !kl_strings_add(&input.files, "")) rc = kl_fail_memory(err);
    if (!rc) rc = kl_files_exclude(&input.files, valid.paths, valid.path_count, &shared, err);
    if (!rc && shared.count)
        rc = kl_fail(
            err, KL_EINVAL, 0,
            "--valid: %s is also training data, so it cannot tell when to stop; give other files, or a "
            "share such as 10%%",
            shared.at[0]);
    kl_strings_free(&shared);
    kl_strings_free(&others);
    kl_input_free(&input);
    return rc;
}

kl_code kl_train_flags_check(const kl_train_options *options, kl_error *err) {
    if (!options->paths.count)
        return kl_fail(err, KL_EINVAL, 0, "name the training data: one or more files or folders");
    if (options->test_label && !options->test_paths.count)
        return kl_fail(err, KL_EINVAL, 0, "--test-label needs --test, which names the images");
    if (options->test_each_epoch && !options->test_paths.count)
        return kl_fail(err, KL_EINVAL, 0, "--test-each-epoch needs --test, which names the data");
    for (size_t i = 0; i < options->paths.count; i++)
        if (kl_path_or_bucket_check(options->paths.at[i], err)) return err->code;
    if (kl_input_configure(&options->data, &(kl_input){0}, err) || kl_hyperparams_check(options, err))
        return err->code;
    if (options->threads <= KL_MAX_THREADS) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0, "--threads %u: the most is %d; use more --workers instead",
                   options->threads, KL_MAX_THREADS);
}

kl_code kl_train_options_check(const kl_train_options *options, kl_error *err) {
    kl_data_options train = kl_train_data(options), valid = kl_validation_data(options),
                    test = kl_test_data(options);
    if (kl_train_flags_check(options, err) || kl_data_check(&train, err)) return err->code;
    if (valid.path_count &&
        (check_other_files(&valid, "--valid", err) || check_valid_is_unseen(options, err)))
        return err->code;
    return test.path_count ? check_other_files(&test, "--test", err) : KL_OK;
}

kl_code kl_train_permissions(const kl_train_options *options, const char *folder, kl_permissions *out,
                             kl_error *err) {
    const kl_data_options sets[] = {kl_train_data(options), kl_test_data(options),
                                    kl_validation_data(options)};
    *out = KL_UNRESTRICTED;
    kl_code rc = KL_OK;
    for (size_t i = 0; !rc && i < KL_COUNT(sets); i++) {
        if (!sets[i].path_count) continue;
        kl_input input;
        rc = kl_input_resolve(&sets[i], NULL, &input, err);
        if (!rc) kl_input_narrow(&input, folder, out);
        kl_input_free(&input);
    }
    return rc;
}

/* Opens the validation or the test files, which are read as the training data was. */
static kl_code open_other(kl_trainer *trainer, kl_data_options files, const char *flag, const char *folder,
                          kl_data **out, kl_error *err) {
    files.log = trainer->log;
    kl_label_use labels = trainer->params.objective.classes ? KL_LABELS_CLASSES : KL_LABELS_NUMBERS;
    return kl_data_open_test(&files, folder, trainer->data, labels, out, err) ? kl_wrap(err, "%s", flag)
                                                                              : KL_OK;
}

static bool tests_while_training(const kl_trainer *trainer) {
    const kl_job *job = &trainer->params.job;
    return trainer->options.test_each_epoch || (job->evaluate && !job->monitor);
}

static kl_code open_others(kl_trainer *trainer, const char *folder, bool verify, kl_error *err) {
    const kl_train_options *options = &trainer->options;
    if (kl_validation_has_files(options) &&
        open_other(trainer, kl_validation_data(options), "--valid", folder, &trainer->valid, err))
        return err->code;
    bool tests = options->test_paths.count && (verify || (tests_while_training(trainer) && folder));
    if (tests && open_other(trainer, kl_test_data(options), "--test", folder, &trainer->test, err))
        return err->code;
    if (verify && trainer->valid) kl_data_report(trainer->valid, &trainer->log);
    if (verify && trainer->test) kl_data_report(trainer->test, &trainer->log);
    return KL_OK;
}

/* With no folder the job is only being planned, for which its length does not matter. */
static kl_code set_up_validation(kl_trainer *trainer, const char *folder, kl_error *err) {
    kl_hyperparams *params = &trainer->params;
    kl_data_hold_out(trainer->data, params->validation.held, params->job.seed, 0);
    if (params->validation.kind != KL_VALID_FOLDS || !folder) return KL_OK;
    if (kl_cross_validate(&trainer->learner, trainer->data, folder, &trainer->log, &trainer->folds, err))
        return err->code;
    params->job.epochs = (uint32_t)kl_json_get_integer(trainer->folds, "epochs");
    for (uint32_t g = 0; g < KL_GROUPS; g++)
        params->groups[g] = kl_hyperparams_scaled(params, g, kl_json_get_real(trainer->folds, "rate"));
    return KL_OK;
}

static kl_code look_up(void *client, const uint64_t *keys, size_t count, float *rows, kl_error *err) {
    return kl_client_lookup(client, 0, keys, count, rows, err);
}

static void report_features(const kl_trainer *trainer) {
    kl_buf lines = {0};
    kl_features_describe(&trainer->features, &lines);
    kl_log_lines(&trainer->log, &lines);
    kl_buf_free(&lines);
}

static kl_path describe_data(const kl_data *data, uint64_t records) {
    return kl_path_of("%" PRIu64 " records with the checksum %016" PRIx64, records,
                      kl_data_fingerprint(data));
}

static kl_path describe_training_data(const kl_trainer *trainer) {
    return describe_data(trainer->data, kl_data_understood(trainer->data)->records);
}

/* Without a parent such data is refused. With one it may be meant, but more often the labels are late. */
static void report_single_class(const kl_trainer *trainer, const kl_columns *columns) {
    if (!trainer->options.parent || !trainer->params.objective.classes) return;
    for (size_t i = 0; i < columns->label.classes.count; i++)
        if (columns->label.classes.at[i].count == columns->records)
            kl_logf(
                &trainer->log,
                "warning: every record has the label '%s', so the model will learn to predict nothing else; "
                "check that the labels are complete",
                kl_excerpt_of(kl_text_of(columns->label.classes.at[i].text)).text);
}

static kl_code prepare(kl_trainer *trainer, const char *folder, bool verify, kl_error *err) {
    const kl_train_options *options = &trainer->options;
    kl_hyperparams *params = &trainer->params;
    kl_data_options files = kl_train_data(options);
    files.log = trainer->log;
    if (!kl_stored_job_is_format1(trainer->stored) && !leave_out_others(options, &trainer->held_out, &files))
        return kl_fail_memory(err);
    if (kl_hyperparams_check(options, err) || kl_data_open_training(&files, folder, &trainer->data, err))
        return err->code;
    const kl_columns *columns = kl_data_understood(trainer->data);
    if (verify) kl_data_report(trainer->data, &trainer->log);
    trainer->learner = (kl_learner){.params = params,
                                    .features = &trainer->features,
                                    .sparse_scaler = &trainer->sparse_scaler,
                                    .look_up = look_up};
    if (kl_roles_check(options, &files, columns, err) ||
        kl_warm_start_features(options, &trainer->features, &trainer->parent_inputs, err))
        return err->code;
    kl_stored_job_features(trainer->stored, columns, &trainer->features);
    kl_path data_setting = describe_training_data(trainer);
    trainer->options.parent_held = kl_warm_start_parent_held(options, data_setting.text, columns->records);
    if (kl_hyperparams_make(options, columns, &trainer->features, params, err) ||
        (!trainer->stored && kl_warm_start_check_held(options, params, data_setting.text, err)))
        return err->code;
    kl_warm_start_hyperparams(options, params);
    if (kl_sparse_scaler_measure(&trainer->sparse_scaler, trainer->data, err) ||
        kl_learner_open(&trainer->learner, columns, err) || open_others(trainer, folder, verify, err) ||
        set_up_validation(trainer, folder, err))
        return err->code;
    if (kl_stored_job_restore(trainer->stored, options, params)) {
        json_decref(trainer->folds); /* Their figures are not those of the job's settings. */
        trainer->folds = NULL;
    }
    trainer->sparse_scaler.used |= kl_parent_has_tensor(options, KL_SPARSE_SCALER_TENSOR);
    if (!verify) return KL_OK;
    if (trainer->stored) kl_logf(&trainer->log, "what no flag gives stays as it was when the job began");
    report_features(trainer);
    kl_hyperparams_report(params, options, columns, &trainer->log);
    kl_warm_start_report(options, params, &trainer->log);
    report_single_class(trainer, columns);
    return KL_OK;
}

kl_code kl_trainer_open(const kl_train_options *options, const char *folder, bool verify, const kl_log *log,
                        kl_trainer **out, kl_error *err) {
    *out = NULL;
    kl_trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer) return kl_fail_memory(err);
    trainer->options = *options;
    trainer->stored = kl_stored_job_find(folder);
    kl_stored_job_fill(trainer->stored, &trainer->options);
    trainer->options.data.first_file_columns = kl_stored_job_is_format1(trainer->stored);
    trainer->options.data.find_kinds = !trainer->options.data.first_file_columns;
    if (log) trainer->log = *log;
    if (prepare(trainer, folder, verify, err)) {
        kl_trainer_close(trainer);
        return err->code;
    }
    *out = trainer;
    return KL_OK;
}

void kl_trainer_close(kl_trainer *trainer) {
    if (!trainer) return;
    json_decref(trainer->folds);
    kl_strings_free(&trainer->held_out);
    kl_spec_free(trainer->stored);
    kl_network_close(&trainer->learner.network);
    kl_sparse_scaler_free(&trainer->sparse_scaler);
    kl_features_free(&trainer->features);
    kl_columns_free(&trainer->parent_inputs.columns);
    kl_data_close(trainer->test);
    kl_data_close(trainer->valid);
    kl_data_close(trainer->data);
    free(trainer);
}

kl_code kl_trainer_pin_data(kl_trainer *trainer, kl_error *err) {
    if (kl_data_pin(trainer->data, err) || (trainer->valid && kl_data_pin(trainer->valid, err)))
        return err->code;
    return trainer->test ? kl_data_pin(trainer->test, err) : KL_OK;
}

KL_PRINTF(4, 5)
static kl_code add_setting(kl_client *client, kl_error *err, const char *name, const char *fmt, ...) {
    char value[256];
    va_list arguments;
    va_start(arguments, fmt);
    vsnprintf(value, sizeof value, fmt, arguments);
    va_end(arguments);
    return kl_client_add_setting(client, name, value, err);
}

static kl_code declare_validation(const kl_trainer *trainer, kl_client *client, kl_error *err) {
    const kl_validation_scheme *validation = &trainer->params.validation;
    if (!kl_validation_is_in_job(validation))
        return kl_stored_job_is_format1(trainer->stored)
                   ? KL_OK
                   : add_setting(client, err, "--valid", validation->kind ? "cross-validation" : "none");
    if (validation->restarts && add_setting(client, err, "--schedule", "restarts")) return err->code;
    if (!trainer->valid)
        return add_setting(client, err, "--valid", "%" PRIu64 " of the records", validation->held);
    return add_setting(client, err, "--valid", "%s",
                       describe_data(trainer->valid, kl_data_records(trainer->valid)).text);
}

/* Declares what decides the result besides the job, the groups and the table. The commonest flags behind
 * those are repeated, so that a worker that differs is refused with the flag's name. A flag comes before the
 * defaults that follow from it, so that the cause is named first. */
static kl_code declare_settings(const kl_trainer *trainer, kl_client *client, kl_error *err) {
    const kl_hyperparams *params = &trainer->params;
    const kl_optimizer *optimizer = &params->groups[KL_GROUP_WEIGHTS];
    const kl_architecture *arch = &params->arch;
    const kl_job *job = &params->job;
    if (add_setting(client, err, "data", "%s", describe_training_data(trainer).text) ||
        add_setting(client, err, "--model", "%s", kl_model_name(arch->kind)) ||
        add_setting(client, err, "--task", "%s",
                    params->objective.classes ? "classification" : "regression") ||
        add_setting(client, err, "--hidden", "%s",
                    arch->hidden.count ? kl_layers_text(&arch->hidden).text : "none") ||
        add_setting(client, err, "--dim", "%u", arch->dim) ||
        add_setting(client, err, "--mode", "%s", job->async ? "async" : "exact") ||
        add_setting(client, err, "--seed", "%" PRIu64, job->seed) ||
        add_setting(client, err, "--batch-size", "%u", job->batch_size) ||
        add_setting(client, err, "--slots", "%u", job->slots) || declare_validation(trainer, client, err) ||
        add_setting(client, err, "--epochs", "%u", job->epochs) ||
        add_setting(client, err, "--optimizer", "%s", kl_optimizer_name(optimizer->kind)) ||
        add_setting(client, err, "--lr", "%.15g", optimizer->lr) ||
        add_setting(client, err, "--embedding-l2", "%.15g", params->embedding_l2) ||
        add_setting(client, err, "--threads", "%s", kl_stored_job_threads(trainer->stored)))
        return err->code;
    return kl_predictor_declare(client, arch, &params->objective, &trainer->features, err);
}

static kl_code declare_weights(kl_trainer *trainer, kl_client *client, kl_error *err) {
    const kl_hyperparams *params = &trainer->params;
    for (uint32_t g = 0; g < params->group_count; g++)
        if (kl_client_add_group(client, &params->groups[g], err)) return err->code;
    for (uint32_t i = 0; i < trainer->learner.network.weight_count; i++) {
        const kl_weights *weights = &trainer->learner.network.weights[i];
        kl_tensor tensor = {.name = weights->name,
                            .role = KL_PARAMETER,
                            .dtype = KL_F32,
                            .rank = weights->bias ? 1 : 2,
                            .shape = {weights->rows, weights->bias ? 0 : weights->columns},
                            .group = kl_learner_group(&trainer->learner, weights),
                            .values = weights->values};
        if (kl_client_add_tensor(client, &tensor, err)) return err->code;
    }
    kl_tensor sparse_scaler = {.name = KL_SPARSE_SCALER_TENSOR,
                               .role = KL_FROZEN,
                               .dtype = KL_F32,
                               .rank = 1,
                               .shape = {KL_SPARSE_SCALES},
                               .values = trainer->sparse_scaler.sizes};
    if (trainer->sparse_scaler.used && kl_client_add_tensor(client, &sparse_scaler, err)) return err->code;
    return params->arch.fields ? kl_client_add_table(client, &params->table, err) : KL_OK;
}

kl_code kl_trainer_declare(kl_trainer *trainer, const kl_client_options *options, kl_client **out,
                           kl_error *err) {
    kl_client_options named = options ? *options : (kl_client_options){0};
    named.build = "kilter " KILTER_VERSION;
    if (kl_client_open(&trainer->params.job, &named, out, err)) return err->code;
    if (!declare_settings(trainer, *out, err) && !declare_weights(trainer, *out, err) &&
        !kl_warm_start_declare(&trainer->options, &trainer->parent_inputs, &trainer->learner.network, *out,
                               err))
        return KL_OK;
    kl_client_close(*out);
    *out = NULL;
    return err->code;
}

double kl_trainer_keys_in_record(const kl_trainer *trainer) { return trainer->features.entries; }

/* Overrules the job's schedule where it has restarts, and for FTRL, which follows none. */
static kl_code tune_rates(const kl_hyperparams *params, kl_client *client, uint64_t step, kl_error *err) {
    bool restarts = params->validation.restarts && kl_validation_is_in_job(&params->validation);
    uint64_t period = kl_sampler_period_steps(&params->job), start = (step - 1) / period * period;
    double factor = restarts ? kl_validation_rate(&params->job, step, start, start + period) : 1;
    for (uint32_t g = 0; g < params->group_count; g++) {
        kl_optimizer optimizer = kl_hyperparams_scaled(params, g, factor);
        if ((restarts || optimizer.kind == KL_FTRL) && kl_client_tune(client, g, &optimizer, err))
            return err->code;
    }
    return KL_OK;
}

static kl_record_range all_of(kl_data *data) {
    return (kl_record_range){data, kl_data_read, 0, data ? kl_data_records(data) : 0};
}

static kl_record_range validation_records(const kl_trainer *trainer) {
    if (trainer->valid) return all_of(trainer->valid);
    return (kl_record_range){trainer->data, kl_data_read_held, 0, trainer->params.validation.held};
}

/* Logs the figures of some records. The AUC is left out of a part, since parts' AUCs do not add up. */
static kl_code log_figures(kl_trainer *trainer, kl_client *client, kl_record_range records, bool is_part,
                           const char *prefix, kl_error *err) {
    if (records.first == records.end) return KL_OK;
    kl_evaluated_model model = {kl_data_understood(trainer->data), &trainer->learner.network,
                                kl_learner_forward, &trainer->learner};
    kl_model_metrics metrics = {.objective = trainer->params.objective};
    kl_code rc = kl_evaluate(&model, records, &metrics, err);
    json_t *values = rc ? NULL : kl_model_metrics_to_json(&metrics), *value;
    const char *name;
    if (!rc && !values) rc = kl_fail_memory(err);
    json_object_del(values, metrics.objective.classes ? "constant_logloss" : "constant_mse");
    if (is_part) json_object_del(values, "auc");
    json_object_foreach(values, name, value) {
        if (!rc)
            rc = kl_client_log_weighted(client, kl_path_of("%s%s", prefix, name).text,
                                        json_is_number(value) ? json_number_value(value) : NAN,
                                        metrics.records, err);
    }
    json_decref(values);
    kl_model_metrics_free(&metrics);
    return rc;
}

/* Each slot has an equal part of the validation records, and the first also has the test data. */
static kl_code evaluate_slot(kl_trainer *trainer, kl_client *client, uint32_t slot, kl_error *err) {
    const kl_job *job = &trainer->params.job;
    kl_record_range part = validation_records(trainer);
    part.first = part.end * slot / job->evaluation_slots;
    part.end = part.end * (slot + 1) / job->evaluation_slots;
    if (log_figures(trainer, client, part, true, "", err)) return kl_wrap(err, "--valid");
    if (!slot && tests_while_training(trainer) &&
        log_figures(trainer, client, all_of(trainer->test), false, job->monitor ? "test/" : "", err))
        return kl_wrap(err, "--test");
    return kl_client_submit(client, NULL, 0, err);
}

static kl_code train_slot(kl_trainer *trainer, kl_client *client, const kl_task *task, kl_error *err) {
    const kl_network *net = &trainer->learner.network;
    kl_batch batch;
    double loss;
    if (kl_data_batch(trainer->data, &trainer->params.job, task, &batch, err) ||
        kl_learner_train(&trainer->learner, &batch, &loss, err) ||
        (net->entries &&
         kl_client_add_rows(client, 0, net->batch.keys, net->entries, net->row_gradients, err)) ||
        tune_rates(&trainer->params, client, task->step, err))
        return err->code;
    /* The sparse scales are the last tensor, and have no gradient. */
    const float *gradients[KL_MAX_WEIGHTS + 1] = {0};
    for (uint32_t i = 0; i < net->weight_count; i++) gradients[i] = net->weights[i].gradient;
    return kl_client_submit(client, gradients, loss, err);
}

kl_code kl_trainer_work(kl_trainer *trainer, kl_client *client, kl_error *err) {
    trainer->learner.table = client;
    for (;;) {
        kl_task task;
        if (kl_client_next(client, &task, err)) return err->code;
        if (task.kind == KL_TASK_END) return KL_OK;
        if (kl_trainer_pin_data(trainer, err)) return err->code;
        if (task.kind == KL_TASK_EVALUATE ? evaluate_slot(trainer, client, task.slot, err)
                                          : train_slot(trainer, client, &task, err))
            return err->code;
    }
}

kl_code kl_trainer_measure(kl_trainer *trainer, const char *model_path, json_t *result, kl_error *err) {
    json_t *folds = trainer->folds;
    if (folds &&
        json_object_update_new(result, json_pack("{ss sO* sO* sO*}", "monitor",
                                                 kl_loss_name(&trainer->params.objective), "best_step",
                                                 json_object_get(result, "steps"), "stopped_early",
                                                 json_object_get(folds, "stopped_early"), "valid",
                                                 json_object_get(folds, "valid"))))
        return kl_fail_memory(err);
    return kl_evaluate_model(trainer->data, validation_records(trainer), all_of(trainer->test), model_path,
                             &trainer->log, result, err);
}

void kl_trainer_describe_slot(kl_trainer *trainer, uint64_t step, uint32_t stride, uint32_t slot,
                              kl_buf *out) {
    kl_data_describe_slot(trainer->data, &trainer->params.job, step, stride, slot, out);
}

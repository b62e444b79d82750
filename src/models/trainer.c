#include "models/trainer.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "data/dataset/dataset.h"
#include "data/formats/input.h"
#include "job/optimizer_settings.h"
#include "kilter/path.h"
#include "models/blas.h"
#include "models/evaluate.h"
#include "models/forward_backward.h"
#include "models/hyperparams.h"
#include "models/predictor.h"

struct kl_trainer {
    const kl_train_options *options;
    kl_log log;
    kl_data *data;
    kl_data *test; /* NULL unless this process measures it. */
    kl_hyperparams params;
    kl_scaler scaler;
    kl_sparse_scaler sparse_scaler;
    kl_network network;
    char build[128];
};

static kl_code check_test_files(const kl_data_options *test, kl_error *err) {
    if (kl_data_check(test, err)) return kl_wrap(err, "--test");
    if (!test->label) return KL_OK;
    kl_input input;
    kl_code rc = kl_input_resolve(test, NULL, &input, err);
    if (!rc && !input.label_files.count)
        rc = kl_fail(err, KL_EINVAL, 0,
                     "--test-label is for IDX images, which %s does not hold; leave it out, and give the "
                     "file a label column like the training data's",
                     input.files.at[0]);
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
        if (kl_path_check(options->paths.at[i], err)) return err->code;
    if (kl_input_configure(&options->data, &(kl_input){0}, err) || kl_hyperparams_check(options, err))
        return err->code;
    return kl_blas_use_threads(KL_MAX(options->threads, 1), err);
}

kl_code kl_train_options_check(const kl_train_options *options, kl_error *err) {
    kl_data_options train = kl_train_data(options), test = kl_test_data(options);
    if (kl_train_flags_check(options, err) || kl_data_check(&train, err)) return err->code;
    return test.path_count ? check_test_files(&test, err) : KL_OK;
}

kl_code kl_train_permissions(const kl_train_options *options, const char *folder, kl_permissions *out,
                             kl_error *err) {
    const kl_data_options sets[] = {kl_train_data(options), kl_test_data(options)};
    *out = KL_UNRESTRICTED;
    kl_code rc = KL_OK;
    for (size_t i = 0; !rc && i < KL_COUNT(sets) && sets[i].path_count; i++) {
        kl_input input;
        rc = kl_input_resolve(&sets[i], NULL, &input, err);
        if (!rc) kl_input_narrow(&input, folder, out);
        kl_input_free(&input);
    }
    return rc;
}

static kl_code open_test(kl_trainer *trainer, const char *folder, kl_error *err) {
    kl_data_options files = kl_test_data(trainer->options);
    files.log = trainer->log;
    kl_label_use labels = trainer->params.objective.classes ? KL_LABELS_CLASSES : KL_LABELS_NUMBERS;
    if (!kl_data_open_test(&files, folder, trainer->data, labels, &trainer->test, err)) return KL_OK;
    return kl_wrap(err, "--test");
}

static kl_code prepare(kl_trainer *trainer, const char *folder, bool verify, kl_error *err) {
    const kl_train_options *options = trainer->options;
    kl_hyperparams *params = &trainer->params;
    kl_data_options files = kl_train_data(options);
    files.log = trainer->log;
    if (kl_hyperparams_check(options, err) || kl_data_open_training(&files, folder, &trainer->data, err))
        return err->code;
    const kl_columns *columns = kl_data_understood(trainer->data);
    if (verify) kl_data_report(trainer->data, &trainer->log);
    if (kl_hyperparams_make(options, columns, params, err) ||
        kl_scaler_open(&trainer->scaler, columns, err) ||
        kl_sparse_scaler_measure(&trainer->sparse_scaler, trainer->data, err) ||
        kl_network_open(&trainer->network, &params->arch, err) || kl_blas_use_threads(params->threads, err))
        return err->code;
    kl_network_randomise(&trainer->network, params->job.seed, params->factor_scale);
    kl_loss_baseline_outputs(&params->objective, columns, trainer->network.bias->values);
    bool measures = options->test_paths.count && (verify || (options->test_each_epoch && folder));
    if (measures && open_test(trainer, folder, err)) return err->code;
    if (!verify) return KL_OK;
    if (trainer->test) kl_data_report(trainer->test, &trainer->log);
    kl_hyperparams_report(params, options, columns, &trainer->log);
    return KL_OK;
}

kl_code kl_trainer_open(const kl_train_options *options, const char *folder, bool verify, const kl_log *log,
                        kl_trainer **out, kl_error *err) {
    *out = NULL;
    kl_trainer *trainer = calloc(1, sizeof *trainer);
    if (!trainer) return kl_fail_memory(err);
    trainer->options = options;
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
    kl_network_close(&trainer->network);
    kl_sparse_scaler_free(&trainer->sparse_scaler);
    kl_scaler_close(&trainer->scaler);
    kl_data_close(trainer->test);
    kl_data_close(trainer->data);
    free(trainer);
}

kl_code kl_trainer_pin_data(kl_trainer *trainer, kl_error *err) {
    if (kl_data_pin(trainer->data, err)) return err->code;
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

/* Declares what decides the result besides the job, the groups and the table. The commonest flags behind
 * those are repeated, so that a worker that differs is refused with the flag's name. A flag comes before the
 * defaults that follow from it, so that the cause is named first. */
static kl_code declare_settings(const kl_trainer *trainer, kl_client *client, kl_error *err) {
    const kl_hyperparams *params = &trainer->params;
    const kl_optimizer *optimizer = &params->groups[KL_GROUP_WEIGHTS];
    const kl_architecture *arch = &params->arch;
    const kl_job *job = &params->job;
    if (add_setting(client, err, "data", "%" PRIu64 " records with the checksum %016" PRIx64, job->records,
                    kl_data_fingerprint(trainer->data)) ||
        add_setting(client, err, "--model", "%s", kl_model_name(arch->kind)) ||
        add_setting(client, err, "--task", "%s",
                    params->objective.classes ? "classification" : "regression") ||
        add_setting(client, err, "--hidden", "%s",
                    arch->hidden.count ? kl_layers_text(&arch->hidden).text : "none") ||
        add_setting(client, err, "--dim", "%u", arch->dim) ||
        add_setting(client, err, "--mode", "%s", job->async ? "async" : "exact") ||
        add_setting(client, err, "--seed", "%" PRIu64, job->seed) ||
        add_setting(client, err, "--batch-size", "%u", job->batch_size) ||
        add_setting(client, err, "--slots", "%u", job->slots) ||
        add_setting(client, err, "--epochs", "%u", job->epochs) ||
        add_setting(client, err, "--optimizer", "%s", kl_optimizer_name(optimizer->kind)) ||
        add_setting(client, err, "--lr", "%.15g", optimizer->lr) ||
        add_setting(client, err, "--embedding-l2", "%.15g", params->embedding_l2) ||
        add_setting(client, err, "--threads", "%u", params->threads))
        return err->code;
    return kl_predictor_declare(client, arch, &params->objective, kl_data_understood(trainer->data), err);
}

static kl_code declare_weights(kl_trainer *trainer, kl_client *client, kl_error *err) {
    const kl_hyperparams *params = &trainer->params;
    for (uint32_t g = 0; g < kl_hyperparams_groups(params); g++)
        if (kl_client_add_group(client, &params->groups[g], err)) return err->code;
    for (uint32_t i = 0; i < trainer->network.weight_count; i++) {
        const kl_weights *weights = &trainer->network.weights[i];
        kl_tensor tensor = {.name = weights->name,
                            .role = KL_PARAMETER,
                            .dtype = KL_F32,
                            .rank = weights->bias ? 1 : 2,
                            .shape = {weights->rows, weights->bias ? 0 : weights->columns},
                            .group = weights->bias ? KL_GROUP_BIASES : KL_GROUP_WEIGHTS,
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
    uint32_t threads = trainer->params.threads;
    snprintf(trainer->build, sizeof trainer->build, "kilter %s, OpenBLAS for %s, %u thread%s", kl_version(),
             kl_blas_name(), threads, threads == 1 ? "" : "s");
    named.build = trainer->build;
    if (kl_client_open(&trainer->params.job, &named, out, err)) return err->code;
    if (!declare_settings(trainer, *out, err) && !declare_weights(trainer, *out, err)) return KL_OK;
    kl_client_close(*out);
    *out = NULL;
    return err->code;
}

double kl_trainer_keys_in_record(const kl_trainer *trainer) {
    return (double)kl_data_understood(trainer->data)->entries / (double)trainer->params.job.records;
}

/* FTRL's penalties are measured against its rate, and a falling rate would let every weight grow back. */
static kl_code exempt_ftrl_from_schedule(const kl_hyperparams *params, kl_client *client, kl_error *err) {
    for (uint32_t g = 0; g < kl_hyperparams_groups(params); g++)
        if (params->groups[g].kind == KL_FTRL && kl_client_tune(client, g, &params->groups[g], err))
            return err->code;
    return KL_OK;
}

typedef struct {
    kl_trainer *trainer;
    kl_client *client;
} worker;

static kl_code forward(void *context, const kl_batch *batch, kl_error *err) {
    const worker *w = context;
    kl_network *net = &w->trainer->network;
    if (kl_network_begin(net, batch, err) ||
        kl_sparse_scaler_apply(&w->trainer->sparse_scaler, &net->batch, err))
        return err->code;
    kl_scaler_apply(&w->trainer->scaler, batch, net->numbers);
    if (net->entries && kl_client_lookup(w->client, 0, batch->keys, net->entries, net->rows, err))
        return err->code;
    kl_network_forward(net);
    return KL_OK;
}

static kl_code evaluate(kl_trainer *trainer, kl_client *client, kl_error *err) {
    kl_evaluated_model model = {kl_data_understood(trainer->data), &trainer->network, forward,
                                &(worker){trainer, client}};
    kl_model_metrics metrics = {.objective = trainer->params.objective};
    kl_code rc = kl_evaluate_test(&model, trainer->test, &metrics, err);
    json_t *values = rc ? NULL : kl_model_metrics_to_json(&metrics), *value;
    const char *name;
    if (!rc && !values) rc = kl_fail_memory(err);
    json_object_foreach(values, name, value) {
        if (!rc && json_is_number(value)) rc = kl_client_log(client, name, json_number_value(value), err);
    }
    json_decref(values);
    kl_model_metrics_free(&metrics);
    return rc ? rc : kl_client_submit(client, NULL, 0, err);
}

static kl_code train_slot(kl_trainer *trainer, kl_client *client, const kl_task *task, kl_error *err) {
    const kl_hyperparams *params = &trainer->params;
    kl_network *net = &trainer->network;
    kl_batch batch;
    if (kl_data_batch(trainer->data, &params->job, task, &batch, err) ||
        forward(&(worker){trainer, client}, &batch, err))
        return err->code;
    double loss = kl_loss_compute(&params->objective, &batch, net->outputs, net->output_gradients);
    kl_network_backward(net, (float)params->embedding_l2);
    if (net->entries && kl_client_add_rows(client, 0, batch.keys, net->entries, net->row_gradients, err))
        return err->code;
    /* The sparse scales are the last tensor, and have no gradient. */
    const float *gradients[KL_MAX_WEIGHTS + 1] = {0};
    for (uint32_t i = 0; i < net->weight_count; i++) gradients[i] = net->weights[i].gradient;
    return exempt_ftrl_from_schedule(params, client, err) ? err->code
                                                          : kl_client_submit(client, gradients, loss, err);
}

kl_code kl_trainer_work(kl_trainer *trainer, kl_client *client, kl_error *err) {
    for (;;) {
        kl_task task;
        if (kl_client_next(client, &task, err)) return err->code;
        if (task.kind == KL_TASK_END) return KL_OK;
        if (kl_trainer_pin_data(trainer, err)) return err->code;
        if (task.kind == KL_TASK_EVALUATE ? evaluate(trainer, client, err)
                                          : train_slot(trainer, client, &task, err))
            return err->code;
    }
}

kl_code kl_trainer_measure(kl_trainer *trainer, const char *model_path, json_t *result, kl_error *err) {
    return kl_evaluate_model(trainer->data, trainer->test, model_path, &trainer->log, result, err);
}

void kl_trainer_describe_slot(kl_trainer *trainer, uint64_t step, uint32_t stride, uint32_t slot,
                              kl_buf *out) {
    kl_data_describe_slot(trainer->data, &trainer->params.job, step, stride, slot, out);
}

#include "models/hyperparams.h"

#include <inttypes.h>
#include <math.h>

#include "data/formats/parse_number.h"
#include "job/batch_schedule.h"
#include "job/optimizer_settings.h"
#include "job/sampler.h"

static kl_code check_model(const kl_train_options *options, kl_error *err) {
    if (options->model == KL_NOT_CHOSEN)
        return kl_fail(err, KL_EINVAL, 0, "say what to train: --model " KL_MODEL_NAMES);
    kl_model_kind kind = (kl_model_kind)options->model;
    if (kind == KL_MODEL_LINEAR && options->goal == KL_GOAL_CLASSIFICATION)
        return kl_fail(err, KL_EINVAL, 0,
                       "--model linear is a regression; for --task classification use --model logistic");
    if (kind == KL_MODEL_LOGISTIC && options->goal == KL_GOAL_REGRESSION)
        return kl_fail(err, KL_EINVAL, 0,
                       "--model logistic classifies; for --task regression use --model linear");
    if (options->hidden && !kl_has_deep(kind))
        return kl_fail(err, KL_EINVAL, 0,
                       "--hidden has no effect on --model %s; only mlp and deepfm have layers",
                       kl_model_name(kind));
    if ((options->dim || !isnan(options->embedding_l2)) && !kl_has_deep(kind) && !kl_has_pairs(kind))
        return kl_fail(err, KL_EINVAL, 0,
                       "%s has no effect on --model %s; only mlp, fm and deepfm have embeddings",
                       options->dim ? "--dim" : "--embedding-l2", kl_model_name(kind));
    kl_layers layers;
    return options->hidden ? kl_layers_parse(options->hidden, &layers, err) : KL_OK;
}

kl_code kl_hyperparams_check(const kl_train_options *options, kl_error *err) {
    if (options->staleness != KL_NOT_CHOSEN && options->mode != KL_MODE_ASYNC)
        return kl_fail(err, KL_EINVAL, 0, "--staleness has no effect in exact mode; add --mode async");
    if (options->max_batch_size && options->mode == KL_MODE_ASYNC)
        return kl_fail(err, KL_EINVAL, 0, "--max-batch-size needs --mode exact");
    if (options->batch_schedule && !options->max_batch_size)
        return kl_fail(err, KL_EINVAL, 0,
                       "--batch-schedule needs the --max-batch-size of the job that chose it");
    if (options->batch_size && options->slots > options->batch_size)
        return kl_fail(err, KL_EINVAL, 0, "--slots %u is more than --batch-size %u; each slot needs a record",
                       options->slots, options->batch_size);
    if (check_model(options, err) || kl_validation_check(options, err)) return err->code;
    return kl_optimizers_check(options, true, err);
}

/* The first flag given that only a table would read; NULL if there is none. */
static const char *table_flag(const kl_train_options *options) {
    bool pairs = kl_has_pairs((kl_model_kind)options->model);
    if (options->table_optimizer != KL_NOT_CHOSEN) return "--table-optimizer";
    if (!isnan(options->table_lr)) return "--table-lr";
    if (options->admit_count) return "--admit-count";
    if (options->evict_steps) return "--evict-steps";
    if (options->dim && !pairs) return "--dim";
    return !isnan(options->embedding_l2) && !pairs ? "--embedding-l2" : NULL;
}

static kl_code check_columns(const kl_columns *columns, kl_error *err) {
    if (!kl_columns_label(columns))
        return kl_fail(err, KL_EINVAL, 0,
                       "the data has no label; name it with --label (for IDX images, the label file)");
    if (!columns->dense_width && !columns->fields)
        return kl_fail(
            err, KL_EINVAL, 0,
            "the data has no column to learn from beside the label '%s'; check --ignore and --separator",
            kl_columns_label(columns)->name);
    return KL_OK;
}

static kl_code choose_features(const kl_train_options *options, const kl_columns *columns,
                               const kl_loss *objective, kl_features *features, kl_error *err) {
    kl_feature_options wanted = {.classify = objective->classes,
                                 .linear = options->model == KL_MODEL_LINEAR,
                                 .only_layers = options->model == KL_MODEL_MLP,
                                 .keep_ids = options->admit_count || options->evict_steps};
    if (kl_features_extend(features, columns, &wanted, err)) return err->code;
    if (features->fields.count) return KL_OK;
    if (table_flag(options))
        return kl_fail(err, KL_EINVAL, 0,
                       "%s has no effect, as no column is categorical; leave it out, or name such columns "
                       "with --categorical",
                       table_flag(options));
    return kl_optimizers_check(options, false, err);
}

static bool whole_labels(const kl_columns *columns) {
    for (size_t c = 0; c < columns->label.classes.count; c++)
        if (columns->label.classes.at[c].value != floor(columns->label.classes.at[c].value)) return false;
    return true;
}

static bool wants_classes(const kl_train_options *options, const kl_columns *columns) {
    if (options->goal != KL_NOT_CHOSEN) return options->goal == KL_GOAL_CLASSIFICATION;
    if (options->model == KL_MODEL_LINEAR || options->model == KL_MODEL_LOGISTIC)
        return options->model == KL_MODEL_LOGISTIC;
    return columns->label.categorical || !columns->label.numeric || columns->label.classes.count == 2;
}

static kl_code check_classes(const kl_train_options *options, const kl_columns *columns, kl_error *err) {
    enum { FEW_CLASSES = 100 };
    const char *label = kl_columns_label(columns)->name;
    size_t classes = columns->label.classes.count;
    if (!classes)
        return kl_fail(err, KL_EINVAL, 0,
                       "the label '%s' has more than %d values, too many for classes; choose another "
                       "--label, or a regression",
                       label, KL_MAX_CLASSES);
    if (classes == 1)
        return kl_fail(err, KL_EINVAL, 0,
                       "the label '%s' is '%s' in every record, so there is nothing to tell apart; choose "
                       "another --label",
                       label, columns->label.classes.at[0].text);
    if (classes == 2 || options->goal == KL_GOAL_CLASSIFICATION) return KL_OK;
    bool amounts = columns->label.numeric && !columns->label.categorical;
    bool sparse = classes > FEW_CLASSES && columns->records < (amounts ? 10 : 2) * classes;
    if (sparse || (amounts && !whole_labels(columns)))
        return kl_fail(
            err, KL_EINVAL, 0,
            "the label '%s' has %zu values in %" PRIu64
            " records, and looks like %s; choose another --label, or insist with --task classification",
            label, classes, columns->records,
            amounts ? "an amount, which --model linear predicts" : "a name");
    return KL_OK;
}

static kl_code choose_objective(const kl_train_options *options, const kl_columns *columns, kl_loss *out,
                                kl_error *err) {
    bool classify = wants_classes(options, columns);
    if (classify && check_classes(options, columns, err)) return err->code;
    if (!classify && !columns->label.numeric)
        return kl_fail(
            err, KL_EINVAL, 0,
            "the label '%s' is text, and a regression needs numbers; use %s, or choose another --label",
            kl_columns_label(columns)->name,
            options->model == KL_MODEL_LINEAR ? "--model logistic" : "--task classification");
    *out = kl_loss_of(columns, classify);
    return KL_OK;
}

static kl_code choose_architecture(const kl_train_options *options, const kl_features *features,
                                   kl_hyperparams *params, kl_error *err) {
    kl_architecture *arch = &params->arch;
    *arch = (kl_architecture){.kind = (kl_model_kind)options->model,
                              .numbers = (uint32_t)features->numbers.count,
                              .fields = (uint32_t)features->fields.count,
                              .outputs = kl_loss_outputs(&params->objective)};
    if (kl_has_embeddings(arch)) arch->dim = options->dim ? options->dim : 16;
    if (!kl_has_deep(arch->kind)) return KL_OK;
    const char *usual = arch->kind == KL_MODEL_DEEPFM ? "64,32" : arch->numbers >= 256 ? "256,128" : "128,64";
    return kl_layers_parse(options->hidden ? options->hidden : usual, &arch->hidden, err);
}

static kl_traits traits_of(const kl_features *features, const kl_hyperparams *params) {
    double records = (double)features->columns->records, keys = params->arch.numbers + features->keys;
    bool sparse = false;
    for (size_t c = 0; c < features->columns->list.count; c++)
        sparse |= features->columns->list.at[c].kind == KL_COLUMN_SPARSE;
    return (kl_traits){
        .fields = sparse ? features->entries : params->arch.fields,
        .classify = params->objective.classes > 0,
        .features = fmax(params->arch.numbers + features->entries, 1),
        .keys_per_record = keys / records,
        .noise = params->objective.classes ? 1 : 3.5,
    };
}

/* Larger data gets larger steps, so that an epoch has at most 1,024 and more workers can help. */
static uint32_t default_batch_size(uint64_t records) {
    uint32_t size = records < 4096 ? 128 : 256;
    while (size < 4096 && records > (uint64_t)size * 1024) size *= 2;
    return size;
}

static kl_code choose_job(const kl_train_options *options, const kl_columns *columns, kl_hyperparams *params,
                          kl_error *err) {
    kl_job *job = &params->job;
    bool least_squares = params->arch.kind == KL_MODEL_LINEAR && !params->arch.fields;
    if (kl_validation_choose(options, columns->records, least_squares, &params->validation, err))
        return err->code;
    uint32_t usual_size = default_batch_size(columns->records);
    if (options->max_batch_size) usual_size = KL_MIN(usual_size, KL_MAX(options->max_batch_size / 2, 1));
    *job = (kl_job){
        .records = columns->records - params->validation.held,
        .batch_size = options->batch_size ? options->batch_size : KL_MAX(usual_size, options->slots),
        .epochs = 1,
        .slots = options->slots,
        .seed = options->seed.value,
        .async = options->mode == KL_MODE_ASYNC,
        .staleness = options->mode == KL_MODE_ASYNC ? options->staleness : 0,
        .compression = (kl_compression)options->compression,
        .max_batch_size = options->max_batch_size,
        .clip_norm = isnan(options->clip_norm) ? 0 : options->clip_norm,
        .schedule = {.kind =
                         options->schedule == KL_NOT_CHOSEN ? KL_COSINE : (kl_schedule_kind)options->schedule,
                     .warmup_steps = options->warmup_steps},
    };
    if (kl_sampler_settle(job, err)) return err->code;
    kl_validation_plan(&params->validation, options, kl_loss_name(&params->objective), job);
    job->batch_schedule = options->batch_schedule;
    kl_batch_schedule strides;
    if (kl_sampler_settle(job, err) || kl_batch_schedule_parse(job->batch_schedule, job, &strides, err))
        return err->code;
    if (options->warmup_steps > kl_sampler_steps(job))
        return kl_fail(err, KL_EINVAL, 0,
                       "--warmup-steps %" PRIu64 " is more than the job's %" PRIu64
                       " steps; lower it, or raise --epochs",
                       options->warmup_steps, kl_sampler_steps(job));
    return KL_OK;
}

/* Pairs of features show spurious correlations of about the square root of keys_per_record, and more so the
 * more features a record has. A penalty near that level suppresses them and keeps the real ones. */
static double default_embedding_l2(const kl_traits *traits) {
    return 0.2 * traits->noise * sqrt(traits->keys_per_record * sqrt(traits->features));
}

static void choose_embeddings(const kl_train_options *options, kl_hyperparams *params) {
    params->factor_scale = (float)(0.15 / sqrt(params->traits.features));
    params->table = (kl_table_config){
        .name = KL_FEATURE_TABLE,
        .width = kl_row_width(&params->arch),
        .group = KL_GROUP_TABLE,
        .init_scale = params->arch.dim ? params->factor_scale : 0,
        .admit_count = options->admit_count,
        .evict_steps = options->evict_steps,
    };
    if (params->arch.dim)
        params->embedding_l2 =
            isnan(options->embedding_l2) ? default_embedding_l2(&params->traits) : options->embedding_l2;
}

kl_code kl_hyperparams_make(const kl_train_options *options, const kl_columns *columns, kl_features *features,
                            kl_hyperparams *out, kl_error *err) {
    *out = (kl_hyperparams){.threads = KL_MAX(options->threads, 1)};
    if (check_columns(columns, err) || choose_objective(options, columns, &out->objective, err) ||
        choose_features(options, columns, &out->objective, features, err) ||
        choose_architecture(options, features, out, err))
        return err->code;
    out->traits = traits_of(features, out);
    if (choose_job(options, columns, out, err)) return err->code;
    choose_embeddings(options, out);
    kl_optimizers_choose(options, &out->arch, &out->job, out->traits, out->groups);
    out->group_count = !out->arch.fields                   ? KL_GROUP_TABLE
                       : out->arch.kind == KL_MODEL_DEEPFM ? KL_GROUPS
                                                           : KL_GROUP_LINEAR;
    return KL_OK;
}

/* FTRL's penalties are measured against its rate, and a falling rate would let every weight grow back. */
kl_optimizer kl_hyperparams_scaled(const kl_hyperparams *params, uint32_t group, double factor) {
    kl_optimizer optimizer = params->groups[group];
    if (optimizer.kind != KL_FTRL) optimizer.lr *= factor;
    return optimizer;
}

static void describe_model(const kl_hyperparams *params, const kl_columns *columns, kl_buf *out) {
    const kl_architecture *arch = &params->arch;
    kl_buf_printf(out, "%s", kl_model_name(arch->kind));
    if (params->objective.classes == 2)
        kl_buf_printf(out, " for the probability of '%s'", columns->label.classes.at[1].text);
    else if (params->objective.classes)
        kl_buf_printf(out, " for %u classes", params->objective.classes);
    else
        kl_buf_printf(out, " regression");
    if (arch->hidden.count) kl_buf_printf(out, ", hidden %s", kl_layers_text(&arch->hidden).text);
    if (arch->dim) kl_buf_printf(out, ", dim %u, embedding L2 %.3g", arch->dim, params->embedding_l2);
}

static void describe_training(const kl_hyperparams *params, kl_buf *out) {
    const kl_optimizer *dense = &params->groups[KL_GROUP_WEIGHTS], *rows = &params->groups[KL_GROUP_TABLE];
    uint32_t size = params->job.batch_size, most = params->job.max_batch_size;
    if (kl_validation_is_in_job(&params->validation)) kl_buf_printf(out, "at most ");
    if (params->job.max_steps)
        kl_buf_printf(out, "steps %" PRIu64, params->job.max_steps);
    else
        kl_buf_printf(out, "epochs %u", params->job.epochs);
    kl_buf_printf(out, ", batch size %u", size);
    if (most) kl_buf_printf(out, " to %u", most / size * size);
    kl_buf_printf(out, ", slots %u; %s at lr %.3g", params->job.slots, kl_optimizer_name(dense->kind),
                  dense->lr);
    if (dense->weight_decay > 0) kl_buf_printf(out, ", weight decay %.3g", dense->weight_decay);
    if (params->arch.fields)
        kl_buf_printf(out, "; the table by %s at lr %.3g", kl_optimizer_name(rows->kind), rows->lr);
}

/* A label such as NA may mean North America. If it means "missing", it turns two classes into three, for
 * which there is no AUC. */
static void warn_of_missing_labels(const kl_columns *columns, const kl_log *log) {
    for (size_t c = 0; c < columns->label.classes.count; c++) {
        const kl_class *class = &columns->label.classes.at[c];
        double value;
        if (kl_number_read(kl_text_of(class->text), KL_MARK_POINT, &value) == KL_NUMBER_MISSING)
            kl_logf(log,
                    "warning: the label '%s' (x %" PRIu64
                    ") is a class of its own; if it means unknown, remove those records",
                    class->text, class->count);
    }
}

void kl_hyperparams_report(const kl_hyperparams *params, const kl_train_options *options,
                           const kl_columns *columns, const kl_log *log) {
    enum { LIKELY_CLASSES = 32 };
    kl_buf model = {0}, training = {0};
    describe_model(params, columns, &model);
    describe_training(params, &training);
    if (!model.failed) kl_logf(log, "model: %s", (char *)model.data);
    if (params->objective.classes > 2) warn_of_missing_labels(columns, log);
    size_t values = columns->label.classes.count;
    if (!params->objective.classes && options->goal == KL_NOT_CHOSEN && options->model != KL_MODEL_LINEAR &&
        values > 2 && values <= LIKELY_CLASSES && whole_labels(columns))
        kl_logf(log, "the label has only %zu values; if they are classes, pass --task classification",
                values);
    if (!training.failed) kl_logf(log, "training: %s", (char *)training.data);
    if (params->validation.held)
        kl_logf(log, "validation: %" PRIu64 " of the records are held out", params->validation.held);
    if (params->job.monitor)
        kl_logf(log, "validation: %s every %" PRIu64 " steps, with a patience of %u; the best model is kept",
                params->job.monitor, kl_sampler_period_steps(&params->job), params->job.patience);
    kl_buf_free(&model);
    kl_buf_free(&training);
}

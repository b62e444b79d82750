#include "models/validation.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "job/optimizer_settings.h"
#include "job/sampler.h"

enum {
    FEWEST_RECORDS = 20,   /* With fewer, the held records could tell nothing. */
    SMALL_RECORDS = 20000, /* With more, a model hardly misses a tenth of them. */
    MOST_HELD = 100000,
};
enum { USUAL_STEPS = 2000, LEAST_EPOCHS = 2, LEAST_VALIDATED_EPOCHS = 4 };
enum { PERIOD_STEPS = 25, PATIENCE_STEPS = 300, LEAST_PATIENCE = 2 };

static bool is_none(const char *word) { return !strcmp(word, "none"); }
static bool is_share(const char *word) { return word[strlen(word) - 1] == '%'; }

/* Returns the percentage, or NaN. */
static double share_of(const char *word) {
    char *end;
    double percent = strtod(word, &end);
    return strcmp(end, "%") == 0 ? percent : NAN;
}

bool kl_validation_has_files(const kl_train_options *options) {
    return options->valid.count && !is_none(options->valid.at[0]) && !is_share(options->valid.at[0]);
}

kl_data_options kl_validation_data(const kl_train_options *options) {
    kl_data_options data = options->data;
    data.paths = (const char *const *)options->valid.at;
    data.path_count = kl_validation_has_files(options) ? options->valid.count : 0;
    data.label = options->valid_label;
    return data;
}

static bool has_length(const kl_train_options *options) { return options->epochs || options->max_steps; }

static bool is_off(const kl_train_options *options) {
    return options->valid.count ? is_none(options->valid.at[0]) : has_length(options);
}

kl_code kl_validation_check(const kl_train_options *options, kl_error *err) {
    for (size_t i = 0; i < options->valid.count; i++) {
        const char *word = options->valid.at[i];
        if (options->valid.count > 1 && (is_none(word) || is_share(word)))
            return kl_fail(err, KL_EINVAL, 0, "--valid %s cannot be given with another --valid", word);
        if (is_share(word) && !(share_of(word) > 0 && share_of(word) < 100))
            return kl_fail(err, KL_EINVAL, 0,
                           "--valid %s: a share is above 0%% and below 100%%, such as 10%%", word);
    }
    if (options->valid_label && !kl_validation_has_files(options))
        return kl_fail(err, KL_EINVAL, 0, "--valid-label needs a --valid that names the images");
    if (is_off(options) && options->patience)
        return kl_fail(
            err, KL_EINVAL, 0,
            "--patience has nothing to judge by; give --valid with files or a share, such as 10%%");
    if (is_off(options) && options->eval_every && !options->test_paths.count)
        return kl_fail(err, KL_EINVAL, 0,
                       "--eval-every has nothing to evaluate; give --test, or --valid with files or a share");
    return KL_OK;
}

static kl_code hold_out(double count, uint64_t records, kl_validation_scheme *out, kl_error *err) {
    out->kind = KL_VALID_SHARE;
    out->held = (uint64_t)fmax(round(count), 1);
    if (out->held < records) return KL_OK;
    return kl_fail(err, KL_EINVAL, 0,
                   "holding out %" PRIu64 " of the %" PRIu64
                   " records leaves none to train on; give a smaller share, or files, to --valid",
                   out->held, records);
}

kl_code kl_validation_choose(const kl_train_options *options, uint64_t records, bool least_squares,
                             kl_validation_scheme *out, kl_error *err) {
    *out = (kl_validation_scheme){.kind = KL_VALID_NONE};
    bool asked = options->valid.count || options->patience || options->eval_every;
    if (is_off(options) || (!asked && (least_squares || records < FEWEST_RECORDS))) return KL_OK;
    out->restarts = !has_length(options) && options->schedule == KL_NOT_CHOSEN;
    if (kl_validation_has_files(options))
        out->kind = KL_VALID_FILES;
    else if (options->valid.count)
        return hold_out((double)records * share_of(options->valid.at[0]) / 100, records, out, err);
    else if (options->parent_held)
        return hold_out((double)options->parent_held, records, out, err);
    else if (asked || options->parent || records >= SMALL_RECORDS)
        return hold_out(fmin((double)records / 10, MOST_HELD), records, out, err);
    else
        out->kind = KL_VALID_FOLDS;
    out->chooses_rate = isnan(options->lr) && isnan(options->table_lr);
    return KL_OK;
}

static uint64_t divide_up(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

void kl_validation_plan(const kl_validation_scheme *validation, const kl_train_options *options,
                        const char *monitor, kl_job *job) {
    uint64_t epoch_steps = kl_sampler_epoch_steps(job);
    uint64_t epochs =
        KL_MAX(divide_up(USUAL_STEPS, epoch_steps), validation->kind ? LEAST_VALIDATED_EPOCHS : LEAST_EPOCHS);
    /* Many passes over a handful of records, with nothing to stop them, would undo what the parent learnt. */
    if (options->parent && !validation->kind && job->records < FEWEST_RECORDS) epochs = 1;
    job->epochs = has_length(options) ? options->epochs : (uint32_t)KL_MIN(epochs, 1000);
    job->max_steps = options->max_steps;
    job->evaluate = options->test_each_epoch;
    job->evaluate_every = options->eval_every;
    if (!kl_validation_is_in_job(validation)) return;
    /* Each new best costs a checkpoint, so short epochs are evaluated several at a time. */
    if (!job->evaluate_every && !has_length(options) && !options->test_each_epoch &&
        epoch_steps < PERIOD_STEPS)
        job->evaluate_every = divide_up(PERIOD_STEPS, epoch_steps) * epoch_steps;
    uint64_t patience = KL_MAX(PATIENCE_STEPS / kl_sampler_period_steps(job), LEAST_PATIENCE);
    job->patience = options->patience ? options->patience : (uint32_t)patience;
    job->monitor = monitor;
    job->evaluation_slots = job->slots;
    if (validation->restarts) job->schedule.kind = KL_CONSTANT;
}

double kl_validation_rate(const kl_job *job, uint64_t step, uint64_t start, uint64_t end) {
    kl_schedule warmup = {.warmup_steps = job->schedule.warmup_steps};
    return kl_schedule_factor(&warmup, step, step) *
           kl_schedule_factor(&(kl_schedule){.kind = KL_COSINE}, step - start, end - start);
}

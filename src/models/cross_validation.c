#include "models/cross_validation.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "job/job_dir.h"
#include "job/optimizer_settings.h"
#include "job/sampler.h"
#include "models/evaluate.h"
#include "models/local_model.h"

enum {
    ENOUGH_HELD = 3000,  /* Folds beyond this many held records would hardly change the choice. */
    BUDGET_STEPS = 1500, /* A long search drops folds, so that they have about this many steps together. */
    PLATEAU_STEPS = 400, /* Embeddings and layers may show no progress for this long, and then learn. */
    PATIENCE_ROUNDS = 2,
    MOST_CUTS = 2, /* of the rates */
};
#define LEAST_GAIN 0.001  /* A round that lowers the loss by a smaller fraction shows no progress. */
#define OVERFITTING 1.005 /* A loss of this many times another is clearly worse. */
/* On noise, the held records are e^x times as likely as under a constant about once in e^x tries at most. */
#define LUCKY_GAIN 5.0
#define HARMLESS_LUCK 0.02 /* The fraction of a constant's loss that may be left to luck. */
#define RARE_CLASS_LOSS                                                                                      \
    0.2 /* A constant's loss for each record, if one in 20 is not of the commonest class. */

typedef struct {
    uint32_t epochs;
    /* These are running sums: each is the loss on its fold and those before it. */
    double losses[KL_FOLDS], constant_losses[KL_FOLDS];
    json_t *figures;
} round_result;

typedef struct {
    kl_data *data;
    const kl_hyperparams *params;
    kl_job job;  /* That of one fold. */
    double rate; /* The factor on the learning rates. */
    uint64_t held;
    uint32_t folds;
    kl_local_model models[KL_FOLDS];
    KL_LIST(round_result) rounds;
} search;

/* Trains a fold's model up to step `end`, and adds its held records to `metrics`. */
static kl_code advance_fold(search *s, uint32_t fold, uint64_t end, kl_model_metrics *metrics,
                            kl_error *err) {
    kl_local_model *model = &s->models[fold];
    kl_data_hold_out(s->data, s->held, s->job.seed, fold);
    for (uint64_t start = model->steps, step = start + 1; step <= end; step++) {
        kl_batch batch;
        double rate = s->job.schedule.kind == KL_CONSTANT ? kl_schedule_factor(&s->job.schedule, step, end)
                                                          : kl_validation_rate(&s->job, step, start, end);
        if (kl_data_batch(s->data, &s->job, &(kl_task){.step = step}, &batch, err) ||
            kl_local_model_step(model, &batch, s->rate * rate, err))
            return err->code;
    }
    kl_evaluated_model evaluated = {kl_data_understood(s->data), &model->learner.network, kl_learner_forward,
                                    &model->learner};
    return kl_evaluate(&evaluated, (kl_record_range){s->data, kl_data_read_held, 0, s->held}, metrics, err);
}

/* Trains all folds up to `epochs`, and appends the result. */
static kl_code run_round(search *s, uint32_t epochs, kl_error *err) {
    uint64_t end = epochs * kl_sampler_epoch_steps(&s->job);
    s->folds = (uint32_t)KL_MIN(s->folds, KL_MAX(BUDGET_STEPS / end, 1));
    kl_model_metrics metrics = {.objective = s->params->objective};
    round_result result = {.epochs = epochs};
    kl_code rc = KL_OK;
    for (uint32_t fold = 0; !rc && fold < s->folds; fold++) {
        rc = advance_fold(s, fold, end, &metrics, err);
        result.losses[fold] = metrics.loss;
        result.constant_losses[fold] = metrics.constant_loss;
    }
    if (!rc && !((result.figures = kl_model_metrics_to_json(&metrics)) && kl_list_push(&s->rounds, result))) {
        json_decref(result.figures);
        rc = kl_fail_memory(err);
    }
    kl_model_metrics_free(&metrics);
    return rc;
}

/* Returns the loss on the folds that are still in the search. */
static double loss_of(const search *s, size_t round) { return s->rounds.at[round].losses[s->folds - 1]; }

/* Returns the least loss of the first `count` rounds. */
static double least_loss(const search *s, size_t count) {
    double least = INFINITY;
    for (size_t round = 0; round < count; round++) least = fmin(least, loss_of(s, round));
    return least;
}

/* Returns the loss that the held records cannot tell from `loss`: their log likelihood is within one half. */
static double as_good_as(const search *s, double loss) {
    return s->params->objective.classes ? loss + 0.5 : loss * (1 + 1 / (double)(s->held * s->folds));
}

static double constant_loss(const search *s) { return s->rounds.at[0].constant_losses[s->folds - 1]; }

/* Two records of a rare class that are alike by chance predict each other across the folds. A model that
 * trusts them rules the class out everywhere else, and pays dearly for each new record of it. */
static bool gain_may_be_luck(const search *s) {
    double constant = constant_loss(s);
    return s->params->objective.classes && constant < RARE_CLASS_LOSS * (double)(s->held * s->folds) &&
           LUCKY_GAIN > HARMLESS_LUCK * constant && least_loss(s, s->rounds.count) > constant - LUCKY_GAIN;
}

/* With few records of a class, a longer round is often the best by luck. So the shortest that is as good
 * wins. */
static size_t best_round(const search *s) {
    if (gain_may_be_luck(s)) return 0;
    double limit = as_good_as(s, least_loss(s, s->rounds.count));
    size_t round = 0;
    while (round + 1 < s->rounds.count && loss_of(s, round) > limit) round++;
    return round;
}

static bool may_be_on_plateau(const search *s) {
    kl_model_kind kind = s->params->arch.kind;
    return (kl_has_pairs(kind) || kl_has_deep(kind)) && s->models[0].steps < PLATEAU_STEPS &&
           loss_of(s, s->rounds.count - 1) < OVERFITTING * least_loss(s, s->rounds.count);
}

/* The job must be no shorter than its warm-up, so the first round is not. */
static kl_code run_rounds(search *s, uint32_t most_epochs, kl_error *err) {
    uint64_t epoch_steps = kl_sampler_epoch_steps(&s->job);
    uint32_t epochs = (uint32_t)(s->job.schedule.warmup_steps / epoch_steps) + 1, idle_rounds = 0;
    for (;; epochs += KL_MAX(epochs * 2 / 5, 1)) {
        epochs = KL_MIN(epochs, most_epochs);
        if (run_round(s, epochs, err)) return err->code;
        size_t last = s->rounds.count - 1;
        idle_rounds = loss_of(s, last) < least_loss(s, last) * (1 - LEAST_GAIN) ? 0 : idle_rounds + 1;
        if (epochs == most_epochs || (idle_rounds >= PATIENCE_ROUNDS && !may_be_on_plateau(s))) return KL_OK;
    }
}

static void forget_rounds(search *s) {
    for (uint32_t fold = 0; fold < KL_FOLDS; fold++) kl_local_model_close(&s->models[fold]);
    memset(s->models, 0, sizeof s->models);
    while (s->rounds.count) json_decref(s->rounds.at[--s->rounds.count].figures);
}

static kl_code search_afresh(search *s, const kl_learner *like, uint32_t most_epochs, kl_error *err) {
    forget_rounds(s);
    for (uint32_t fold = 0; fold < s->folds; fold++)
        if (kl_local_model_open(&s->models[fold], like, kl_data_understood(s->data),
                                kl_sampler_epoch_steps(&s->job), err))
            return err->code;
    return run_rounds(s, most_epochs, err);
}

static bool loses_to_constant(const search *s) {
    double constant = constant_loss(s);
    return gain_may_be_luck(s) ||
           least_loss(s, s->rounds.count) > fmax(as_good_as(s, constant), OVERFITTING * constant);
}

static kl_code run_search(search *s, const kl_learner *like, json_t **out, kl_error *err) {
    if (search_afresh(s, like, s->job.epochs, err)) return err->code;
    for (int cuts = 0; s->params->validation.chooses_rate && cuts < MOST_CUTS && loses_to_constant(s);
         cuts++) {
        s->rate /= 4;
        if (search_afresh(s, like, s->rounds.at[0].epochs, err)) return err->code;
    }
    const round_result *best = &s->rounds.at[best_round(s)];
    *out = json_pack("{sI sb sf sO}", "epochs", (json_int_t)best->epochs, "stopped_early",
                     best->epochs < s->job.epochs, "rate", s->rate, "valid", best->figures);
    return *out ? KL_OK : kl_fail_memory(err);
}

static kl_code compute(const kl_learner *like, kl_data *data, const kl_log *log, json_t **out,
                       kl_error *err) {
    const kl_job *job = &like->params->job;
    search *s = calloc(1, sizeof *s);
    if (!s) return kl_fail_memory(err);
    s->data = data;
    s->params = like->params;
    s->rate = 1;
    s->held = job->records / KL_FOLDS;
    s->folds = (uint32_t)KL_MIN((ENOUGH_HELD + s->held - 1) / s->held, KL_FOLDS);
    s->job = (kl_job){.records = job->records - s->held,
                      .batch_size = job->batch_size,
                      .epochs = job->epochs,
                      .slots = 1,
                      .seed = job->seed,
                      .schedule = job->schedule};
    kl_logf(log, "choosing the number of epochs by cross-validation");
    kl_code rc = run_search(s, like, out, err);
    kl_data_hold_out(data, 0, 0, 0);
    forget_rounds(s);
    free(s->rounds.at);
    free(s);
    return rc;
}

/* Names the file by all that the result depends on. A worker with other flags then finds no other's. */
static kl_code name_file(const kl_hyperparams *params, const kl_data *data, kl_path *out, kl_error *err) {
    const kl_job *job = &params->job;
    kl_buf key = {0};
    kl_buf_printf(&key, "%s %" PRIu64 " %u %" PRIu64 " %a %d %" PRIu64 " %u %u %u %a", kl_data_columns(data),
                  kl_data_fingerprint(data), job->batch_size, job->seed, job->clip_norm,
                  (int)job->schedule.kind, job->schedule.warmup_steps, params->table.admit_count,
                  params->table.evict_steps, params->objective.classes, params->embedding_l2);
    kl_write_u32(&key, params->validation.chooses_rate);
    kl_write_bytes(&key, &params->arch, sizeof params->arch);
    for (uint32_t g = 0; g < KL_GROUPS; g++) kl_optimizer_write(&key, &params->groups[g]);
    *out = kl_path_of(KL_VALIDATION_FOLDER "/%016" PRIx64 ".json", kl_hash(key.data, key.size, 0));
    kl_code rc = key.failed ? kl_fail_memory(err) : KL_OK;
    kl_buf_free(&key);
    return rc;
}

static kl_code load(kl_storage *storage, const char *name, uint32_t most_epochs, json_t **out,
                    kl_error *err) {
    kl_code rc = kl_storage_get_json(storage, name, out, err);
    if (rc && rc != KL_ECORRUPT) return rc;
    json_int_t epochs = kl_json_get_integer(*out, "epochs");
    double rate = kl_json_get_real(*out, "rate");
    if (epochs >= 1 && epochs <= most_epochs && rate > 0 && rate <= 1) return KL_OK;
    json_decref(*out);
    *out = NULL;
    return kl_fail(err, KL_ECORRUPT, 0, "%s is damaged: delete it, and run the command again",
                   kl_storage_name(storage, name).text);
}

kl_code kl_cross_validate(const kl_learner *like, kl_data *data, const char *folder, const kl_log *log,
                          json_t **out, kl_error *err) {
    kl_storage storage;
    kl_path name;
    uint32_t most_epochs = like->params->job.epochs;
    *out = NULL;
    if (kl_storage_open(&storage, folder, err) || name_file(like->params, data, &name, err)) return err->code;
    kl_code rc = load(&storage, name.text, most_epochs, out, err);
    if (rc != KL_ENOTFOUND) return rc;
    json_t *found = NULL;
    rc = compute(like, data, log, &found, err);
    if (!rc) rc = kl_storage_put_json(&storage, name.text, found, KL_PUT_IF_ABSENT, err);
    json_decref(found);
    return rc && rc != KL_ECONFLICT ? rc : load(&storage, name.text, most_epochs, out, err);
}

/* validation.h: what a built-in model is judged by, and the length of training that follows from that. */
#ifndef KL_MODELS_VALIDATION_H
#define KL_MODELS_VALIDATION_H

#include "kilter/client.h"
#include "models/train_options.h"

enum { KL_FOLDS = 5 };

typedef enum {
    KL_VALID_NONE,
    KL_VALID_FILES, /* The job evaluates on other files, stops early and keeps its best model. */
    KL_VALID_SHARE, /* It does the same on training records that it holds out. */
    KL_VALID_FOLDS, /* Cross-validation chooses the number of epochs, and the job trains on every record. */
} kl_validation_kind;

typedef struct {
    kl_validation_kind kind;
    uint64_t held; /* The number of records that the job holds out. */
    /* The length is not known in advance, so no schedule can span it. Instead the rate falls to 0 before each
     * evaluation and then starts again, so that every model that is judged has settled. */
    bool restarts;
    bool chooses_rate; /* No flag gives a rate, so cross-validation may lower the default ones. */
} kl_validation_scheme;

static inline bool kl_validation_is_in_job(const kl_validation_scheme *validation) {
    return validation->kind == KL_VALID_FILES || validation->kind == KL_VALID_SHARE;
}

/* Whether --valid names files. */
bool kl_validation_has_files(const kl_train_options *options);
/* How to read those files. It borrows from `options`, and has no paths if there are none. */
kl_data_options kl_validation_data(const kl_train_options *options);
/* KL_EINVAL, naming the flag, for a wrong --valid, and for a flag that would have no effect without one. */
kl_code kl_validation_check(const kl_train_options *options, kl_error *err);
/* The options must have passed the check. `least_squares` says that the model is to converge, not to stop. */
kl_code kl_validation_choose(const kl_train_options *options, uint64_t records, bool least_squares,
                             kl_validation_scheme *out, kl_error *err);
/* Sets the length and the evaluations of a job whose batch size and slots are settled. Under validation the
 * default length is only a limit. */
void kl_validation_plan(const kl_validation_scheme *validation, const kl_train_options *options,
                        const char *monitor, kl_job *job);
/* Returns the factor on the rates in `step` of a job with restarts, in a period that has the steps after
 * `start` up to `end`. */
double kl_validation_rate(const kl_job *job, uint64_t step, uint64_t start, uint64_t end);

#endif

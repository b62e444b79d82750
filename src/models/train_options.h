/* train_options.h: what the user asked of a built-in model. hyperparams.h fills in the rest from the data. */
#ifndef KL_MODELS_TRAIN_OPTIONS_H
#define KL_MODELS_TRAIN_OPTIONS_H

#include <jansson.h>

#include "base/flags.h"
#include "base/util.h"
#include "kilter/data.h"

#define KL_GOAL_NAMES "regression|classification"
#define KL_MODE_NAMES "exact|async"

enum { KL_NOT_CHOSEN = -1 };
enum { KL_GOAL_REGRESSION, KL_GOAL_CLASSIFICATION };
enum { KL_MODE_EXACT, KL_MODE_ASYNC };

/* An option that was not given is KL_NOT_CHOSEN for a choice, NaN for a real number, and otherwise 0 or
 * NULL. */
typedef struct {
    kl_strings paths, test_paths; /* owned */
    kl_strings valid;             /* owned: paths, or else a share or "none" */
    kl_data_options data;         /* It says how to read all the files. Its own paths are unused. */
    const char *test_label, *valid_label;
    bool test_each_epoch;
    int goal; /* --task */
    const char *from;
    json_t *parent, *parent_model; /* owned: what `from` names, and its "kilter.model" (parent_options.h) */
    uint64_t parent_held;          /* How many records the parent held out, if it had this very data. */

    int model; /* kl_model_kind */
    const char *hidden;
    uint32_t dim;
    double embedding_l2;

    uint32_t epochs, batch_size, slots, threads;
    uint64_t max_steps, eval_every;
    uint32_t patience;
    kl_optional_u64 seed;
    int mode;
    int32_t staleness; /* KL_NOT_CHOSEN if not given */
    int compression;   /* kl_compression */
    uint32_t max_batch_size;
    const char *batch_schedule;

    int optimizer, table_optimizer; /* kl_optimizer_kind */
    double lr, table_lr;
    double momentum, weight_decay, beta1, beta2, rho, eps, l1, l2;
    bool nesterov;
    int schedule; /* kl_schedule_kind */
    uint64_t warmup_steps;
    double clip_norm;
    uint32_t admit_count, evict_steps;
} kl_train_options;

/* Returns options of which none is given. */
kl_train_options kl_train_options_empty(void);
void kl_train_options_free(kl_train_options *options);

/* How to read the training data and the test data. Both borrow from `options`. */
kl_data_options kl_train_data(const kl_train_options *options);
kl_data_options kl_test_data(const kl_train_options *options);

#endif

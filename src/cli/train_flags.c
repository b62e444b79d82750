#include "cli/train_flags.h"

#include <string.h>

#include "cli/data_flags.h"
#include "job/optimizer_settings.h"
#include "job/sampler.h"
#include "job/spec.h"
#include "models/architecture.h"

#define AT(field) offsetof(kl_train_options, field)

static const kl_flag model_flags[] = {
    {"model", KL_FLAG_CHOICE, AT(model), KL_MODEL_NAMES, "what to train", 0, 0},
    {"from", KL_FLAG_TEXT, AT(from), "JOB",
     "start from a finished job, or a model file; the flags that are left out then have its values", 0, 0},
    {"task", KL_FLAG_CHOICE, AT(goal), KL_GOAL_NAMES, "default: by the model and the label", 0, 0},
    {"hidden", KL_FLAG_TEXT, AT(hidden), "256,128", "the widths of the layers of mlp and deepfm", 0, 0},
    {"dim", KL_FLAG_U32, AT(dim), "N", "the size of an embedding in mlp, fm and deepfm", 1, KL_MAX_DIM},
    {"embedding-l2", KL_FLAG_REAL, AT(embedding_l2), "X", "the penalty on the embeddings that a record uses",
     0, 0},
    {0},
};

static const kl_flag test_flags[] = {
    {"valid", KL_FLAG_TEXTS, AT(valid), "DATA",
     "stop early, and keep the best model, by these files (may be repeated), by a share of the training "
     "records such as 10%, or none (default: by the data's size; none with --epochs or --max-steps)",
     0, 0},
    {"valid-label", KL_FLAG_TEXT, AT(valid_label), "FILE", "the label file of IDX validation images", 0, 0},
    {"test", KL_FLAG_TEXTS, AT(test_paths), "DATA", "measure the finished model on this; may be repeated", 0,
     0},
    {"test-each-epoch", KL_FLAG_SWITCH, AT(test_each_epoch), NULL,
     "and after every epoch too, while training waits", 0, 0},
    {"test-label", KL_FLAG_TEXT, AT(test_label), "FILE", "the label file of IDX test images", 0, 0},
    {0},
};

static const kl_flag training_flags[] = {
    {"epochs", KL_FLAG_U32, AT(epochs), "N", "passes over the data (default: by validation)", 1, 0},
    {"max-steps", KL_FLAG_U64, AT(max_steps), "N", "the length in steps; with --epochs, the shorter counts",
     1, 0},
    {"eval-every", KL_FLAG_U64, AT(eval_every), "STEPS",
     "evaluate on --valid, or without that on --test, this often (default: each epoch)", 1, 0},
    {"patience", KL_FLAG_U32, AT(patience), "N", "stop after this many evaluations with no new best", 1, 0},
    {"batch-size", KL_FLAG_U32, AT(batch_size), "N", "records in a whole step", 1, 0},
    {"max-batch-size", KL_FLAG_U32, AT(max_batch_size), "N",
     "let the batch grow up to this where that learns faster; the model then depends on timing", 2, 0},
    {"batch-schedule", KL_FLAG_TEXT, AT(batch_schedule), "STEP:N,...",
     "with --max-batch-size, replay the batch_schedule of an earlier result", 0, 0},
    {"slots", KL_FLAG_U32, AT(slots), "N",
     "parts of a step, and so the most workers that can help (default: batch size / 64, as a power of two up "
     "to 16)",
     1, KL_MAX_SLOTS},
    {"seed", KL_FLAG_OPTIONAL, AT(seed), "N",
     "of the initial weights and the order of the records (default 0)", 0, 0},
    {"threads", KL_FLAG_U32, AT(threads), "N", "of each worker's matrix products, up to 8 (default 1)", 1, 0},
    {"mode", KL_FLAG_CHOICE, AT(mode), KL_MODE_NAMES,
     "exact (default), or async: each slot updates the model by itself, and the model varies from run to run",
     0, 0},
    {"staleness", KL_FLAG_U32, AT(staleness), "N",
     "in async mode, the most updates between a slot's reading the model and its own (default: twice the "
     "slots)",
     0, KL_MAX_STALENESS},
    {"compress", KL_FLAG_CHOICE, AT(compression), KL_COMPRESSION_NAMES,
     "send gradients in 16 bits (default none); with feedback, the model's last bits depend on the workers",
     0, 0},
    {0},
};

static const kl_flag optimizer_flags[] = {
    {"optimizer", KL_FLAG_CHOICE, AT(optimizer), KL_OPTIMIZER_NAMES, "of all the weights, tables included", 0,
     0},
    {"lr", KL_FLAG_REAL, AT(lr), "X", "the learning rate at its highest", 0, 0},
    {"schedule", KL_FLAG_CHOICE, AT(schedule), KL_SCHEDULE_NAMES,
     "how the rate falls to 0 over the job (default cosine)", 0, 0},
    {"warmup-steps", KL_FLAG_U64, AT(warmup_steps), "N", "steps over which the rate first rises", 0, 0},
    {"clip-norm", KL_FLAG_REAL, AT(clip_norm), "X", "the largest global norm of a step's gradient", 0, 0},
    {"weight-decay", KL_FLAG_REAL, AT(weight_decay), "X", "of all but the biases; not with ftrl", 0, 0},
    {"momentum", KL_FLAG_REAL, AT(momentum), "X", "of sgd and rmsprop", 0, 0},
    {"nesterov", KL_FLAG_SWITCH, AT(nesterov), NULL, "Nesterov's momentum, for sgd", 0, 0},
    {"beta1", KL_FLAG_REAL, AT(beta1), "X", "of adam and adamw", 0, 0},
    {"beta2", KL_FLAG_REAL, AT(beta2), "X", "likewise", 0, 0},
    {"rho", KL_FLAG_REAL, AT(rho), "X", "the smoothing of adadelta and rmsprop", 0, 0},
    {"eps", KL_FLAG_REAL, AT(eps), "X", "added to the divisor of all but sgd", 0, 0},
    {"l1", KL_FLAG_REAL, AT(l1), "X", "ftrl's L1 penalty, which sets weights to 0", 0, 0},
    {"l2", KL_FLAG_REAL, AT(l2), "X", "ftrl's L2 penalty", 0, 0},
    {0},
};

static const kl_flag table_flags[] = {
    {"table-optimizer", KL_FLAG_CHOICE, AT(table_optimizer), KL_OPTIMIZER_NAMES, "of the table alone", 0, 0},
    {"table-lr", KL_FLAG_REAL, AT(table_lr), "X", "the table's learning rate (default: in step with --lr)", 0,
     0},
    {"admit-count", KL_FLAG_U32, AT(admit_count), "N", "a key gets a row once it has come this often", 1, 0},
    {"evict-steps", KL_FLAG_U32, AT(evict_steps), "N", "a key is forgotten after this many steps without it",
     1, 0},
    {0},
};

void kl_train_flag_groups(kl_train_options *options, kl_strings *echo,
                          kl_flag_group groups[KL_TRAIN_FLAG_GROUPS]) {
    const kl_flag_group all[KL_TRAIN_FLAG_GROUPS] = {
        {"Model", model_flags, options, echo},
        {"Data", kl_column_flags, &options->data, echo},
        {NULL, test_flags, options, echo},
        {NULL, kl_file_flags, &options->data, echo},
        {"Training (the defaults depend on the data, and are printed)", training_flags, options, echo},
        {"Optimizer", optimizer_flags, options, echo},
        {"The table of categorical and libsvm features", table_flags, options, echo},
    };
    memcpy(groups, all, sizeof all);
}

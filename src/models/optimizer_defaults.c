#include "models/optimizer_defaults.h"

#include <math.h>

#include "job/optimizer_settings.h"
#include "job/sampler.h"

#define SETTING(flag, field)                                                                                 \
    { flag, offsetof(kl_train_options, field), offsetof(kl_optimizer, field) }

/* The flags that go to whichever optimizer has a use for them. */
static const struct setting {
    const char *flag;
    size_t in_options, in_optimizer;
} settings[] = {
    SETTING("--weight-decay", weight_decay),
    SETTING("--momentum", momentum),
    SETTING("--beta1", beta1),
    SETTING("--beta2", beta2),
    SETTING("--rho", rho),
    SETTING("--eps", eps),
    SETTING("--l1", l1),
    SETTING("--l2", l2),
};

static double given(const kl_train_options *options, const struct setting *setting) {
    return *(const double *)((const char *)options + setting->in_options);
}

static void set_value(kl_optimizer *optimizer, const struct setting *setting, double value) {
    *(double *)((char *)optimizer + setting->in_optimizer) = value;
}

static kl_code try_setting(kl_optimizer_kind kind, const struct setting *setting, double value,
                           kl_error *err) {
    kl_optimizer optimizer = kl_optimizer_defaults(kind);
    set_value(&optimizer, setting, value);
    return kl_optimizer_check(&optimizer, err);
}

static bool has_setting(kl_optimizer_kind kind, const struct setting *setting) {
    kl_error unused;
    return !try_setting(kind, setting, 0.5, &unused); /* Every setting accepts 0.5. */
}

static kl_optimizer_kind dense_kind(const kl_train_options *options) {
    if (options->optimizer != KL_NOT_CHOSEN) return (kl_optimizer_kind)options->optimizer;
    return options->model == KL_MODEL_MLP ? KL_ADAMW : KL_ADAM;
}

static kl_optimizer_kind table_kind(const kl_train_options *options) {
    if (options->table_optimizer != KL_NOT_CHOSEN) return (kl_optimizer_kind)options->table_optimizer;
    return options->optimizer != KL_NOT_CHOSEN ? (kl_optimizer_kind)options->optimizer : KL_ADAGRAD;
}

static kl_code refuse_unused(const char *flag, kl_optimizer_kind dense, kl_optimizer_kind rows,
                             kl_error *err) {
    if (dense == rows)
        return kl_fail(err, KL_EINVAL, 0,
                       "%s has no effect on the optimizer %s; leave it out, or choose another --optimizer",
                       flag, kl_optimizer_name(dense));
    return kl_fail(err, KL_EINVAL, 0,
                   "%s has no effect on the optimizer %s, nor on the table's %s; leave it out, or choose "
                   "another --optimizer",
                   flag, kl_optimizer_name(dense), kl_optimizer_name(rows));
}

kl_code kl_optimizers_check(const kl_train_options *options, bool table, kl_error *err) {
    kl_optimizer_kind dense = dense_kind(options), rows = table ? table_kind(options) : dense;
    for (const struct setting *setting = settings; setting < settings + KL_COUNT(settings); setting++) {
        double value = given(options, setting);
        if (isnan(value)) continue;
        if (!has_setting(dense, setting) && !has_setting(rows, setting))
            return refuse_unused(setting->flag, dense, rows, err);
        if ((has_setting(dense, setting) && try_setting(dense, setting, value, err)) ||
            (has_setting(rows, setting) && try_setting(rows, setting, value, err)))
            return kl_wrap(err, "%s", setting->flag);
    }
    if (options->nesterov && dense != KL_SGD && rows != KL_SGD)
        return refuse_unused("--nesterov", dense, rows, err);
    if (options->nesterov && !(options->momentum > 0))
        return kl_fail(err, KL_EINVAL, 0, "--nesterov needs a momentum, such as --momentum 0.9");
    if (dense == KL_FTRL && rows == KL_FTRL && (options->schedule > KL_CONSTANT || options->warmup_steps))
        return refuse_unused(options->warmup_steps ? "--warmup-steps" : "--schedule", dense, rows, err);
    if (options->lr == 0 || options->table_lr == 0)
        return kl_fail(err, KL_EINVAL, 0, "%s must be above 0", options->lr == 0 ? "--lr" : "--table-lr");
    return KL_OK;
}

static void apply_settings(const kl_train_options *options, kl_optimizer *optimizer) {
    for (const struct setting *setting = settings; setting < settings + KL_COUNT(settings); setting++)
        if (!isnan(given(options, setting)) && has_setting(optimizer->kind, setting))
            set_value(optimizer, setting, given(options, setting));
    optimizer->nesterov = options->nesterov && optimizer->kind == KL_SGD;
}

/* What the default rates depend on. */
typedef struct {
    const kl_architecture *arch;
    const kl_job *job;
    kl_traits traits;
    double steps, passes; /* The length that the defaults allow for, in steps and in epochs. */
} problem;

/* Plain gradient descent is stable below the inverse of the curvature, which grows with a record's features.
 */
static double sgd_rate(const kl_train_options *options, const problem *p) {
    double linear = (p->traits.classify ? 4 : 0.5) / (p->traits.features + 1), other = 0.05;
    double rate = kl_has_linear(p->arch->kind) ? linear : other;
    if (p->arch->dim) rate = fmin(rate, other);
    return options->momentum > 0 ? rate * fmax(1 - options->momentum, 0.01) : rate;
}

/* An adaptive optimizer's first steps move every weight by the full rate, and all of a record's features may
 * push its output the same way. A short job cannot recover from that overshoot, so its rate is capped. */
static double safe_rate(const problem *p, double rate) {
    return fmin(rate, 0.2 * p->steps / p->traits.features);
}

/* Adam moves every weight by about the same amount, so the rate must fall as the number of inputs grows. */
static double adam_rate(const kl_architecture *arch) {
    if (!kl_has_deep(arch->kind)) return 0.2 / sqrt(fmax(arch->numbers, 16));
    return 0.04 / sqrt(fmax(arch->numbers + arch->fields * arch->dim, 16));
}

static double default_decay(const problem *p, const kl_optimizer *optimizer) {
    const kl_architecture *arch = p->arch;
    if (optimizer->kind == KL_ADAMW && kl_has_deep(arch->kind)) {
        /* The decay's time constant, in epochs. A regression on numbers alone needs the longer one. */
        double memory = p->traits.classify || arch->fields ? 7 : 60;
        return 1 / (optimizer->lr * memory * fmax((double)kl_sampler_epoch_steps(p->job), 16));
    }
    if (optimizer->kind == KL_ADAMW || optimizer->kind == KL_FTRL || !kl_has_pairs(arch->kind))
        return optimizer->weight_decay;
    /* Without decay, the weights above the embeddings would grow to undo the embeddings' penalty, and overfit
     * rare keys. */
    return 0.06 * p->traits.noise * fmin(p->traits.keys_per_record, 0.05);
}

static kl_optimizer dense_defaults(const kl_train_options *options, const problem *p) {
    kl_optimizer optimizer = kl_optimizer_defaults(dense_kind(options));
    double rate = adam_rate(p->arch);
    switch (optimizer.kind) {
    case KL_SGD: optimizer.lr = sgd_rate(options, p); break;
    case KL_ADAGRAD:
    case KL_FTRL: optimizer.lr = rate * (p->arch->kind == KL_MODEL_FM ? 2 : 10); break;
    case KL_ADADELTA: break;
    default: optimizer.lr = rate;
    }
    if (options->optimizer == KL_NOT_CHOSEN && p->arch->kind == KL_MODEL_LINEAR) {
        /* Correlated columns, such as x and its square, make the problem ill-conditioned. A higher rate and a
         * shorter second moment let it converge in the default number of steps. */
        optimizer.lr *= 6;
        optimizer.beta2 = 0.99;
    }
    if (optimizer.kind != KL_SGD && optimizer.kind != KL_ADADELTA) optimizer.lr = safe_rate(p, optimizer.lr);
    optimizer.weight_decay = default_decay(p, &optimizer);
    return optimizer;
}

/* At the rate that wide layers need, the numbers' linear weights would lag until the table had overfitted. */
static double linear_rate(const problem *p, const kl_optimizer *dense) {
    if (dense->kind != KL_ADAM && dense->kind != KL_ADAMW) return dense->lr;
    return fmax(dense->lr, safe_rate(p, 0.1 / sqrt(fmax(p->arch->numbers, 16))));
}

/* Returns by how much a rare key's step is less than its record's gradient. More epochs afford more of it.
 * Embeddings get less, because they must first grow from near 0, and have a penalty of their own. All of a
 * record's fields move its output the same way, so many fields need more, or they overshoot together. That
 * lengthens training, and matters little once an epoch has hundreds of steps to settle in. */
static double table_damping(const problem *p) {
    double usual = p->arch->dim ? 0.7 * p->passes : 3 * fmin(p->passes, 5);
    double affordable = fmin(2 * p->passes * p->passes, 4000 / (double)kl_sampler_epoch_steps(p->job));
    return fmax(usual, fmin(5 * p->traits.fields, affordable));
}

/* A row moves in proportion to its gradients until their squares add up to the square of `patience`. That
 * holds a rare key near its start, much as an L2 penalty does. */
static kl_optimizer table_defaults(const kl_train_options *options, const problem *p) {
    kl_optimizer optimizer = kl_optimizer_defaults(table_kind(options));
    double rate = safe_rate(p, p->arch->dim ? 0.15 : 0.3);
    double patience = rate * table_damping(p) * p->traits.noise / p->job->batch_size;
    switch (optimizer.kind) {
    case KL_SGD: optimizer.lr = sgd_rate(options, p); break;
    case KL_ADAGRAD:
        optimizer.lr = rate;
        optimizer.initial_accumulator = patience * patience;
        break;
    case KL_FTRL:
        optimizer.lr = rate;
        if (!p->arch->dim) optimizer.eps = patience; /* It would erase an embedding's random initial value. */
        break;
    case KL_ADADELTA: break;
    default: optimizer.lr = rate / 20;
    }
    return optimizer;
}

/* A job with a constant rate may be continued, and must then give what one longer job would. So its defaults
 * do not depend on its length. */
static double steps_of(const kl_train_options *options, const kl_job *job) {
    return options->schedule == KL_CONSTANT ? INFINITY : (double)kl_sampler_steps(job);
}

static double passes_of(const kl_train_options *options, const kl_job *job) {
    return options->schedule == KL_CONSTANT ? 1 : fmin(job->epochs, 10);
}

void kl_optimizers_choose(const kl_train_options *options, const kl_architecture *arch, const kl_job *job,
                          kl_traits traits, kl_optimizer groups[KL_GROUPS]) {
    const problem *p = &(problem){arch, job, traits, steps_of(options, job), passes_of(options, job)};
    groups[KL_GROUP_WEIGHTS] = dense_defaults(options, p);
    groups[KL_GROUP_TABLE] = table_defaults(options, p);
    groups[KL_GROUP_LINEAR].lr = linear_rate(p, &groups[KL_GROUP_WEIGHTS]);
    kl_optimizers_apply_flags(options, groups);
}

void kl_optimizers_apply_flags(const kl_train_options *options, kl_optimizer groups[KL_GROUPS]) {
    kl_optimizer dense = groups[KL_GROUP_WEIGHTS], rows = groups[KL_GROUP_TABLE];
    double linear = groups[KL_GROUP_LINEAR].lr;
    if (!isnan(options->lr)) {
        linear = fmin(linear * (options->lr / dense.lr), fmax(linear, options->lr));
        rows.lr = rows.kind == dense.kind ? options->lr : rows.lr * (options->lr / dense.lr);
        dense.lr = options->lr;
    }
    if (!isnan(options->table_lr)) rows.lr = options->table_lr;
    apply_settings(options, &dense);
    apply_settings(options, &rows);
    groups[KL_GROUP_WEIGHTS] = groups[KL_GROUP_LINEAR] = dense;
    groups[KL_GROUP_LINEAR].lr = linear;
    groups[KL_GROUP_TABLE] = rows;
    dense.weight_decay = dense.l1 = dense.l2 = 0;
    if (dense.kind == KL_FTRL) dense.eps = 0; /* It would erase the bias's initial value. */
    groups[KL_GROUP_BIASES] = dense;
}

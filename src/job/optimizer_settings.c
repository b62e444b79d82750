#include "job/optimizer_settings.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/util.h"

enum {
    SGD = 1 << KL_SGD,
    ADAGRAD = 1 << KL_ADAGRAD,
    ADADELTA = 1 << KL_ADADELTA,
    ADAMS = 1 << KL_ADAM | 1 << KL_ADAMW,
    RMSPROP = 1 << KL_RMSPROP,
    FTRL = 1 << KL_FTRL,
    ALL = SGD | ADAGRAD | ADADELTA | ADAMS | RMSPROP | FTRL,
};

/* The kernels zero a mean of squares whose root is not far below this, and then only eps bounds a step. */
#define LEAST_EPS 1e-16

typedef enum { AMOUNT, FRACTION, BELOW_ONE, SWITCH } field_type;

typedef struct {
    const char *name;
    size_t offset;
    field_type type;
    unsigned kinds; /* This has a bit for each kind that uses the field. */
} optimizer_field;

#define FIELD(name, type, kinds)                                                                             \
    { #name, offsetof(kl_optimizer, name), type, kinds }

/* The fields are sent and stored in this order. */
static const optimizer_field fields[] = {
    FIELD(lr, AMOUNT, ALL),
    FIELD(weight_decay, AMOUNT, ALL & ~FTRL),
    FIELD(momentum, AMOUNT, SGD | RMSPROP),
    FIELD(dampening, FRACTION, SGD),
    FIELD(beta1, BELOW_ONE, ADAMS),
    FIELD(beta2, BELOW_ONE, ADAMS),
    FIELD(rho, FRACTION, ADADELTA | RMSPROP),
    FIELD(eps, AMOUNT, ALL & ~SGD),
    FIELD(lr_decay, AMOUNT, ADAGRAD),
    FIELD(initial_accumulator, AMOUNT, ADAGRAD | FTRL),
    FIELD(l1, AMOUNT, FTRL),
    FIELD(l2, AMOUNT, FTRL),
    FIELD(nesterov, SWITCH, SGD),
    FIELD(amsgrad, SWITCH, ADAMS),
    FIELD(centered, SWITCH, RMSPROP),
    FIELD(maximize, SWITCH, ALL),
};

static const char *const kind_names[] = {"sgd", "adagrad", "adadelta", "adam", "adamw", "rmsprop", "ftrl"};

const char *kl_optimizer_name(kl_optimizer_kind kind) { return kind_names[kind]; }

static bool uses(const kl_optimizer *optimizer, const optimizer_field *f) {
    return f->kinds >> optimizer->kind & 1;
}

static double get(const kl_optimizer *optimizer, const optimizer_field *f) {
    const void *at = (const char *)optimizer + f->offset;
    return f->type == SWITCH ? *(const bool *)at : *(const double *)at;
}

static void set(kl_optimizer *optimizer, const optimizer_field *f, double value) {
    void *at = (char *)optimizer + f->offset;
    if (f->type == SWITCH)
        *(bool *)at = value != 0;
    else
        *(double *)at = value;
}

kl_optimizer kl_optimizer_defaults(kl_optimizer_kind kind) {
    static const kl_optimizer defaults[] = {
        [KL_SGD] = {.lr = 1e-3},
        [KL_ADAGRAD] = {.lr = 1e-2, .eps = 1e-10},
        [KL_ADADELTA] = {.lr = 1, .rho = 0.9, .eps = 1e-6},
        [KL_ADAM] = {.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8},
        [KL_ADAMW] = {.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .weight_decay = 1e-2},
        [KL_RMSPROP] = {.lr = 1e-2, .rho = 0.99, .eps = 1e-8},
        [KL_FTRL] = {.lr = 0.05},
    };
    kl_optimizer optimizer = (size_t)kind < KL_COUNT(defaults) ? defaults[kind] : (kl_optimizer){0};
    optimizer.kind = kind;
    return optimizer;
}

static kl_code check_field(const kl_optimizer *optimizer, const optimizer_field *f, kl_error *err) {
    const char *kind = kind_names[optimizer->kind], *range = NULL;
    double value = get(optimizer, f);
    if (!uses(optimizer, f) && value != 0)
        return kl_fail(err, KL_EINVAL, 0, "%s has no %s: leave it out, or choose another optimizer", kind,
                       f->name);
    if (f->type == AMOUNT && !(value >= 0 && value <= FLT_MAX)) range = "finite and not negative";
    if (f->type == FRACTION && !(value >= 0 && value <= 1)) range = "between 0 and 1";
    if (f->type == BELOW_ONE && !(value >= 0 && value < 1)) range = "at least 0 and below 1";
    if (range) return kl_fail(err, KL_EINVAL, 0, "%s's %s must be %s, not %g", kind, f->name, range, value);
    return KL_OK;
}

static bool needs_eps(const kl_optimizer *optimizer) {
    if (optimizer->kind == KL_ADAGRAD) return optimizer->initial_accumulator < LEAST_EPS * LEAST_EPS;
    return optimizer->kind != KL_SGD && optimizer->kind != KL_FTRL;
}

kl_code kl_optimizer_check(const kl_optimizer *optimizer, kl_error *err) {
    if ((size_t)optimizer->kind >= KL_COUNT(kind_names))
        return kl_fail(err, KL_EINVAL, 0, "the optimizer's kind must be one of " KL_OPTIMIZER_NAMES);
    for (size_t i = 0; i < KL_COUNT(fields); i++)
        if (check_field(optimizer, &fields[i], err)) return err->code;
    if (needs_eps(optimizer) && optimizer->eps < LEAST_EPS)
        return kl_fail(err, KL_EINVAL, 0, "%s's eps must be at least %g, not %g", kind_names[optimizer->kind],
                       LEAST_EPS, optimizer->eps);
    if (optimizer->nesterov && (optimizer->momentum == 0 || optimizer->dampening != 0))
        return kl_fail(err, KL_EINVAL, 0, "sgd's nesterov needs a momentum above 0, and no dampening");
    if (optimizer->dampening != 0 && optimizer->momentum == 0)
        return kl_fail(err, KL_EINVAL, 0, "sgd's dampening needs a momentum above 0");
    return KL_OK;
}

uint32_t kl_optimizer_state_count(const kl_optimizer *optimizer) {
    switch (optimizer->kind) {
    case KL_SGD: return optimizer->momentum != 0;
    case KL_ADAGRAD: return 1;
    case KL_ADAM:
    case KL_ADAMW: return 2 + optimizer->amsgrad;
    case KL_RMSPROP: return 1 + optimizer->centered + (optimizer->momentum != 0);
    default: return 2;
    }
}

static kl_optimizer_kind family_of(const kl_optimizer *optimizer) {
    return optimizer->kind == KL_ADAMW ? KL_ADAM : optimizer->kind;
}

bool kl_optimizers_share_state(const kl_optimizer *a, const kl_optimizer *b) {
    return family_of(a) == family_of(b) && a->centered == b->centered &&
           kl_optimizer_state_count(a) == kl_optimizer_state_count(b);
}

double kl_optimizer_gradient_gain(const kl_optimizer *optimizer, double gain) {
    if (optimizer->kind == KL_SGD) return 1;
    return optimizer->kind == KL_ADAGRAD || optimizer->kind == KL_FTRL ? gain : sqrt(gain);
}

void kl_optimizer_apply_gain(kl_optimizer *optimizer, double gain) {
    double of_gradient = kl_optimizer_gradient_gain(optimizer, gain);
    optimizer->lr *= gain / of_gradient;
    optimizer->weight_decay *= of_gradient;
}

json_t *kl_optimizer_to_json(const kl_optimizer *optimizer) {
    json_t *json = json_pack("{ss}", "kind", kind_names[optimizer->kind]);
    for (const optimizer_field *f = fields; json && f < fields + KL_COUNT(fields); f++) {
        if (!uses(optimizer, f)) continue;
        double value = get(optimizer, f);
        if (json_object_set_new(json, f->name, f->type == SWITCH ? json_boolean(value) : json_real(value))) {
            json_decref(json);
            return NULL;
        }
    }
    return json;
}

static kl_code set_from_json(kl_optimizer *optimizer, const char *name, const json_t *value, kl_error *err) {
    for (const optimizer_field *f = fields; f < fields + KL_COUNT(fields); f++) {
        if (strcmp(f->name, name) != 0) continue;
        if (f->type == SWITCH ? !json_is_boolean(value) : !json_is_number(value))
            return kl_fail(err, KL_EINVAL, 0, "the optimizer's %s must be %s", name,
                           f->type == SWITCH ? "true or false" : "a number");
        set(optimizer, f, f->type == SWITCH ? json_is_true(value) : json_number_value(value));
        return KL_OK;
    }
    return kl_fail(err, KL_EINVAL, 0, "no optimizer has a setting called '%s'", name);
}

kl_code kl_optimizer_from_json(const json_t *json, kl_optimizer *out, kl_error *err) {
    const char *name = json_string_value(json_object_get(json, "kind"));
    size_t kind = 0;
    while (kind < KL_COUNT(kind_names) && !(name && strcmp(name, kind_names[kind]) == 0)) kind++;
    kl_optimizer optimizer = kl_optimizer_defaults((kl_optimizer_kind)kind);
    json_t *value = NULL;
    json_object_foreach((json_t *)json, name, value) {
        if (strcmp(name, "kind") != 0 && set_from_json(&optimizer, name, value, err)) return err->code;
    }
    if (kl_optimizer_check(&optimizer, err)) return err->code;
    *out = optimizer;
    return KL_OK;
}

void kl_optimizer_write(kl_buf *out, const kl_optimizer *optimizer) {
    kl_write_u8(out, (uint8_t)optimizer->kind);
    for (const optimizer_field *f = fields; f < fields + KL_COUNT(fields); f++) {
        if (!uses(optimizer, f)) continue;
        if (f->type == SWITCH)
            kl_write_u8(out, get(optimizer, f) != 0);
        else
            kl_write_f64(out, get(optimizer, f));
    }
}

kl_optimizer kl_optimizer_read(kl_reader *in) {
    kl_optimizer optimizer = {.kind = (kl_optimizer_kind)kl_read_u8(in)};
    if ((size_t)optimizer.kind >= KL_COUNT(kind_names)) in->failed = true;
    for (const optimizer_field *f = fields; !in->failed && f < fields + KL_COUNT(fields); f++)
        if (uses(&optimizer, f)) set(&optimizer, f, f->type == SWITCH ? kl_read_u8(in) : kl_read_f64(in));
    kl_error unused;
    if (in->failed || kl_optimizer_check(&optimizer, &unused)) in->failed = true;
    return in->failed ? (kl_optimizer){0} : optimizer;
}

kl_code kl_schedule_check(const kl_schedule *schedule, kl_error *err) {
    if ((unsigned)schedule->kind > KL_COSINE)
        return kl_fail(err, KL_EINVAL, 0, "the schedule's kind must be one of " KL_SCHEDULE_NAMES);
    if (!(schedule->final_factor >= 0 && schedule->final_factor <= 1))
        return kl_fail(err, KL_EINVAL, 0, "the schedule's final_factor must be between 0 and 1, not %g",
                       schedule->final_factor);
    if (schedule->kind == KL_CONSTANT && schedule->final_factor != 0)
        return kl_fail(err, KL_EINVAL, 0, "a constant schedule has no final_factor: choose linear or cosine");
    return KL_OK;
}

/* Returns (1 + cos(pi t)) / 2 for t in [0, 1], as 1 - sin(pi t / 2)^2. The series is exact to rounding. */
static double half_cosine(double t) {
    double x = t * 1.5707963267948966, series = 1;
    for (int k = 24; k > 0; k -= 2) series = 1 - series * x * x / (k * (k + 1));
    double sine = x * series;
    return KL_MAX(1 - sine * sine, 0);
}

double kl_schedule_factor(const kl_schedule *schedule, uint64_t step, uint64_t total_steps) {
    uint64_t warmup = schedule->warmup_steps;
    if (warmup && step <= warmup) return (double)step / (double)warmup;
    if (schedule->kind == KL_CONSTANT || step <= warmup + 1) return 1;
    if (step > total_steps) return schedule->final_factor;
    double done = (double)(step - warmup - 1) / (double)(total_steps - warmup);
    double left = schedule->kind == KL_LINEAR ? 1 - done : half_cosine(done);
    return schedule->final_factor + (1 - schedule->final_factor) * left;
}

#include "compat/protocol/optimizer.h"

#include <float.h>
#include <math.h>

#include "base/protobuf.h"
#include "base/util.h"

/* These are field numbers of OptimizerConfig, and of its SGDConfig. */
enum { KIND = 1, SGD = 3, ADADELTA, ADAGRAD, ADAM, LR_POLICY = 11, CONST_LR, LINEAR_LR };
enum { NESTEROV = 24, CLIP_NORM = 101, CLIP_VALUE };

#define AT(field) offsetof(kl_paddle_optimizer, field)

static const struct {
    uint64_t message, number;
    const char *name;
    size_t offset;
    double initial, below;
} numbers[] = {
    {SGD, 21, "momentum", AT(momentum), 0, INFINITY},
    {SGD, 23, "decay", AT(decay), 0, INFINITY},
    {ADADELTA, 33, "rho", AT(rho), 0.9, 1 + DBL_EPSILON},
    {ADADELTA, 31, "epsilon", AT(epsilon), 1e-5, INFINITY},
    {ADADELTA, 32, "decay", AT(decay), 0, INFINITY},
    {ADAGRAD, 41, "epsilon", AT(epsilon), 1e-5, INFINITY},
    {ADAGRAD, 42, "decay", AT(decay), 0, INFINITY},
    {ADAM, 41, "beta_1", AT(beta1), 0, 1},
    {ADAM, 42, "beta_2", AT(beta2), 0, 1},
    {ADAM, 43, "epsilon", AT(epsilon), 0, INFINITY},
    {ADAM, 44, "decay", AT(decay), 0, INFINITY},
    {CONST_LR, 1, "learning_rate", AT(lr), 1, INFINITY},
    {LINEAR_LR, 1, "learning_rate", AT(lr), 1, INFINITY},
    {LINEAR_LR, 2, "lr_decay_a", AT(lr_slope), 0, INFINITY},
    {LINEAR_LR, 3, "lr_decay_b", AT(lr_floor), 0, INFINITY},
};

/* Sets *value to the last such field, if there is one. Returns false if the message is malformed. */
static bool find(kl_span message, uint64_t number, uint64_t type, kl_span *value) {
    kl_reader in = kl_reader_of(message);
    for (kl_pb_field field; kl_pb_next_field(&in, &field);) {
        if (field.number != number) continue;
        if (field.type != type) return false;
        *value = field.bytes;
    }
    return !in.failed;
}

/* Works like `find` within a nested message. Protobuf merges the repeats of such a message. */
static bool find_within(kl_span config, uint64_t message, uint64_t number, uint64_t type, kl_span *value) {
    kl_reader in = kl_reader_of(config);
    for (kl_pb_field field; kl_pb_next_field(&in, &field);) {
        if (field.number != message) continue;
        if (field.type != KL_PB_DELIMITED || !find(field.bytes, number, type, value)) return false;
    }
    return !in.failed;
}

static uint64_t varint_or(kl_span value, uint64_t absent) {
    kl_reader in = kl_reader_of(value);
    return value.size ? kl_pb_read_varint(&in) : absent;
}

static double double_or(kl_span value, double absent) {
    kl_reader in = kl_reader_of(value);
    return value.size ? kl_read_f64(&in) : absent;
}

static kl_code malformed(kl_error *err) {
    return kl_fail(err, KL_EINVAL, 0, "the config is not a serialized OptimizerConfig");
}

static kl_code read_numbers(kl_span config, uint64_t message, kl_paddle_optimizer *out, kl_error *err) {
    for (size_t i = 0; i < KL_COUNT(numbers); i++) {
        if (numbers[i].message != message) continue;
        kl_span bytes = {0};
        if (!find_within(config, message, numbers[i].number, KL_PB_FIXED_64, &bytes)) return malformed(err);
        double value = double_or(bytes, numbers[i].initial);
        if (!(value >= 0 && value < numbers[i].below))
            return kl_fail(err, KL_EINVAL, 0, "the config's %s is %g: it must be at least 0 and below %g",
                           numbers[i].name, value, numbers[i].below);
        *(double *)((char *)out + numbers[i].offset) = value;
    }
    return KL_OK;
}

kl_code kl_paddle_optimizer_read(kl_span config, kl_paddle_optimizer *out, kl_error *err) {
    kl_span kind = {0}, policy = {0}, nesterov = {0}, clip_norm = {0}, clip_value = {0};
    if (!find(config, KIND, KL_PB_VARINT, &kind) || !find(config, LR_POLICY, KL_PB_VARINT, &policy) ||
        !find(config, CLIP_NORM, KL_PB_FIXED_64, &clip_norm) ||
        !find(config, CLIP_VALUE, KL_PB_FIXED_64, &clip_value) ||
        !find_within(config, SGD, NESTEROV, KL_PB_VARINT, &nesterov))
        return malformed(err);
    *out = (kl_paddle_optimizer){.kind = varint_or(kind, KL_PADDLE_SGD),
                                 .nesterov = varint_or(nesterov, 0),
                                 .clips = double_or(clip_norm, 0) != 0 || double_or(clip_value, 0) != 0};
    if (out->kind < KL_PADDLE_SGD || out->kind > KL_PADDLE_ADAM)
        return kl_fail(err, KL_EINVAL, 0,
                       "the config's optimizer must be SGD (1), Adadelta (2), Adagrad (3) or Adam (4)");
    if (varint_or(policy, 0) > 1)
        return kl_fail(err, KL_EINVAL, 0, "the config's lr_policy must be Const (0) or Linear (1)");
    if (read_numbers(config, SGD + out->kind - KL_PADDLE_SGD, out, err)) return err->code;
    return read_numbers(config, CONST_LR + varint_or(policy, 0), out, err);
}

size_t kl_paddle_optimizer_state_count(const kl_paddle_optimizer *optimizer) {
    if (optimizer->kind == KL_PADDLE_SGD) return optimizer->momentum != 0;
    return optimizer->kind == KL_PADDLE_ADAGRAD ? 1 : 2;
}

#define INLINE static inline __attribute__((always_inline))

/* This is an array of floats or, if `wide`, of doubles. The arithmetic is in doubles for both. */
typedef struct {
    void *at;
    bool wide;
} array;

INLINE double get(array a, size_t i) { return a.wide ? ((double *)a.at)[i] : ((float *)a.at)[i]; }

/* A value that gets no gradient decays towards the denormals, which are slow, so it is flushed to 0. */
INLINE double put(array a, size_t i, double x) {
    if (a.wide)
        ((double *)a.at)[i] = fabs(x) < 0x1p-900 ? 0 : x;
    else
        ((float *)a.at)[i] = fabs(x) < FLT_MIN ? 0 : (float)x;
    return x;
}

/* Adam's epsilon is 0 by default, and a weight that has had no gradient must stay as it is. */
INLINE double over_root(double x, double square) { return square > 0 ? x / sqrt(square) : 0; }

/* Updates the optimizer state of weight i, which lies at i + n and i + 2n, and returns the weight's
 * change. */
INLINE double change(const kl_paddle_optimizer *o, double rate, array values, size_t i, size_t n, double g) {
    double decay = o->decay * get(values, i);
    size_t first = i + n, second = i + 2 * n;
    if (o->kind == KL_PADDLE_SGD) {
        double velocity = -rate * (g + decay);
        if (o->momentum != 0) velocity = put(values, first, o->momentum * get(values, first) + velocity);
        return o->nesterov ? o->momentum * velocity - rate * g : velocity;
    }
    if (o->kind == KL_PADDLE_ADAGRAD)
        return -rate * (over_root(g, put(values, first, get(values, first) + g * g) + o->epsilon) + decay);
    if (o->kind == KL_PADDLE_ADADELTA) {
        double gradients = put(values, first, o->rho * get(values, first) + (1 - o->rho) * g * g);
        double step = over_root(g * sqrt(get(values, second) + o->epsilon), gradients + o->epsilon);
        put(values, second, o->rho * get(values, second) + (1 - o->rho) * step * step);
        return -rate * (step + decay);
    }
    double m = put(values, first, o->beta1 * get(values, first) + (1 - o->beta1) * g);
    double v = put(values, second, o->beta2 * get(values, second) + (1 - o->beta2) * g * g);
    return -rate * (over_root(m, v + o->epsilon) + decay);
}

INLINE void apply(kl_paddle_optimizer o, double rate, array values, array gradient, size_t n) {
    for (size_t i = 0; i < n; i++)
        put(values, i, get(values, i) + change(&o, rate, values, i, n, get(gradient, i)));
}

void kl_paddle_optimizer_apply(const kl_paddle_optimizer *optimizer, uint64_t count, bool wide, void *values,
                               const void *gradient, size_t n) {
    const kl_paddle_optimizer *o = optimizer;
    double t = (double)count, rate = fmax(o->lr - o->lr_slope * t, o->lr_floor);
    if (o->kind == KL_PADDLE_ADAM) rate *= sqrt(1 - pow(o->beta2, t)) / (1 - pow(o->beta1, t));
    if (wide)
        apply(*o, rate, (array){values, true}, (array){(void *)gradient, true}, n);
    else
        apply(*o, rate, (array){values, false}, (array){(void *)gradient, false}, n);
}

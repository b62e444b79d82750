/* Each optimizer against its formula in float64. */
#include <fenv.h>
#include <math.h>
#include <string.h>

#include "base/hash.h"
#include "base/util.h"
#include "job/optimizer_settings.h"
#include "params/optimizer_step.h"
#include "support/check.h"
#include "support/optimizers.h"

/* One weight, with the state of torch.optim and of FTRL-Proximal. */
typedef struct {
    double w, buffer, sum, square_avg, acc_delta, exp_avg, max_square_avg, grad_avg, z;
} weight;

static void exact_sgd(const kl_optimizer *o, int t, weight *p, double g) {
    if (o->momentum != 0) {
        p->buffer = t == 1 ? g : o->momentum * p->buffer + (1 - o->dampening) * g;
        g = o->nesterov ? g + o->momentum * p->buffer : p->buffer;
    }
    p->w -= o->lr * g;
}

static void exact_adadelta(const kl_optimizer *o, weight *p, double g) {
    p->square_avg = o->rho * p->square_avg + (1 - o->rho) * g * g;
    double delta = sqrt(p->acc_delta + o->eps) / sqrt(p->square_avg + o->eps) * g;
    p->acc_delta = o->rho * p->acc_delta + (1 - o->rho) * delta * delta;
    p->w -= o->lr * delta;
}

static void exact_adam(const kl_optimizer *o, int t, weight *p, double g) {
    if (o->kind == KL_ADAMW) p->w -= o->lr * o->weight_decay * p->w;
    p->exp_avg = o->beta1 * p->exp_avg + (1 - o->beta1) * g;
    p->square_avg = o->beta2 * p->square_avg + (1 - o->beta2) * g * g;
    p->max_square_avg = fmax(p->max_square_avg, p->square_avg);
    double v = (o->amsgrad ? p->max_square_avg : p->square_avg) / (1 - pow(o->beta2, t));
    p->w -= o->lr * p->exp_avg / (1 - pow(o->beta1, t)) / (sqrt(v) + o->eps);
}

static void exact_rmsprop(const kl_optimizer *o, weight *p, double g) {
    p->square_avg = o->rho * p->square_avg + (1 - o->rho) * g * g;
    if (o->centered) p->grad_avg = o->rho * p->grad_avg + (1 - o->rho) * g;
    p->buffer = o->momentum * p->buffer + g / (sqrt(p->square_avg - p->grad_avg * p->grad_avg) + o->eps);
    p->w -= o->lr * p->buffer;
}

static void exact_ftrl(const kl_optimizer *o, weight *p, double g) {
    p->z += g - (sqrt(p->sum + g * g) - sqrt(p->sum)) / o->lr * p->w;
    p->sum += g * g;
    double curvature = (o->eps + sqrt(p->sum)) / o->lr + o->l2;
    p->w = fabs(p->z) <= o->l1 ? 0 : -(p->z - copysign(o->l1, p->z)) / curvature;
}

static void exact_update(const kl_optimizer *o, int t, weight *p, double g) {
    if (o->maximize) g = -g;
    if (o->kind != KL_ADAMW) g += o->weight_decay * p->w;
    switch (o->kind) {
    case KL_SGD: exact_sgd(o, t, p, g); break;
    case KL_ADAGRAD:
        p->sum += g * g;
        p->w -= o->lr / (1 + (t - 1) * o->lr_decay) * g / (sqrt(p->sum) + o->eps);
        break;
    case KL_ADADELTA: exact_adadelta(o, p, g); break;
    case KL_ADAM:
    case KL_ADAMW: exact_adam(o, t, p, g); break;
    case KL_RMSPROP: exact_rmsprop(o, p, g); break;
    case KL_FTRL: exact_ftrl(o, p, g); break;
    }
}

static float uniform(kl_rng *rng) { return (float)(2 * kl_rng_unit(rng) - 1); }

static void test_updates_follow_their_formulas(void **state) {
    (void)state;
    enum { N = 31 };
    for (size_t c = 0; c < KL_COUNT(cases); c++) {
        const kl_optimizer *o = &cases[c].optimizer;
        kl_error err;
        assert_ok(kl_optimizer_check(o, &err));
        kl_rng rng = {c};
        float values[4 * N + 1], gradient[N],
            *past_end = values + (size_t)N * (1 + kl_optimizer_state_count(o));
        weight exact[N];
        for (size_t i = 0; i < KL_COUNT(values); i++) values[i] = uniform(&rng);
        for (size_t i = 0; i < N; i++) exact[i] = (weight){.w = values[i], .sum = o->initial_accumulator};
        *past_end = 7;
        kl_update_reset(o, values, N);
        for (int t = 1; t <= 200; t++) {
            for (size_t i = 0; i < N; i++) gradient[i] = uniform(&rng);
            kl_update_apply(o, (uint64_t)t, 0.5F, values, gradient, N);
            for (size_t i = 0; i < N; i++) {
                exact_update(o, t, &exact[i], gradient[i] * 0.5);
                if (!(fabs(values[i] - exact[i].w) < 1e-5))
                    fail_msg("%s, step %d: %.9g, not %.9g", cases[c].name, t, values[i], exact[i].w);
            }
        }
        assert_true(*past_end == 7);
    }
}

/* One gradient and then none: the state decays, and must reach 0 without lingering among the denormals. */
static void test_idle_state_never_turns_denormal(void **state) {
    (void)state;
    for (size_t c = 0; c < KL_COUNT(cases); c++) {
        const kl_optimizer *o = &cases[c].optimizer;
        float values[4] = {1e-12F};
        int underflows = 0;
        kl_update_reset(o, values, 1);
        for (uint64_t count = 1; count <= 50000; count++) {
            feclearexcept(FE_UNDERFLOW);
            kl_update_apply(o, count, 1, values, &(float){count == 1 ? 1e-12F : 0}, 1);
            underflows += fetestexcept(FE_UNDERFLOW) != 0;
            for (size_t i = 0; i < 4; i++)
                if (fpclassify(values[i]) == FP_SUBNORMAL) fail_msg("%s: value %zu", cases[c].name, i);
        }
        if (underflows > 50) fail_msg("%s underflowed in %d steps", cases[c].name, underflows);
    }
}

static void test_ftrl_makes_exact_zeros_and_follows_a_schedule(void **state) {
    (void)state;
    kl_optimizer o = {KL_FTRL, .lr = 0.5, .l1 = 1};
    float values[9] = {0, 0, 0.25F};
    kl_update_apply(&o, 1, 1, values, (float[]){0.9F, -4, 0}, 3);
    assert_true(values[0] == 0 && values[1] == 0.375F && values[2] == 0.25F);

    o = (kl_optimizer){KL_FTRL, .lr = 0.5};
    float one[3] = {0};
    kl_update_apply(&o, 1, 1, one, (float[]){-3}, 1);
    o.lr = 0;
    kl_update_apply(&o, 2, 1, one, (float[]){4}, 1);
    assert_true(one[0] == 0.5F);
}

static void test_centered_rmsprop_survives_a_steady_gradient(void **state) {
    (void)state;
    const kl_optimizer o = {RMSPROP, .centered = true};
    float values[3 * 8] = {0}, gradient[8] = {0.1F, 0.3F, 0.7F, 1.1F, 1.3F, 1.7F, 1.9F, 2.3F};
    for (uint64_t count = 1; count <= 1000; count++) kl_update_apply(&o, count, 1, values, gradient, 8);
    for (size_t i = 0; i < 8; i++) assert_true(isfinite(values[i]) && values[i] < 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_updates_follow_their_formulas),
        cmocka_unit_test(test_idle_state_never_turns_denormal),
        cmocka_unit_test(test_ftrl_makes_exact_zeros_and_follows_a_schedule),
        cmocka_unit_test(test_centered_rmsprop_survives_a_steady_gradient),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

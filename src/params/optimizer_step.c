#include "params/optimizer_step.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "job/optimizer_settings.h"

void kl_update_reset(const kl_optimizer *optimizer, float *values, size_t n) {
    memset(values + n, 0, kl_optimizer_state_count(optimizer) * n * sizeof *values);
    if (optimizer->initial_accumulator == 0) return;
    /* Adagrad and FTRL both keep their sums of squares first. */
    for (size_t i = 0; i < n; i++) values[n + i] = (float)optimizer->initial_accumulator;
}

/* FTRL computes a weight from its state alone, so it needs the state that gives this weight. */
void kl_update_adopt(const kl_optimizer *optimizer, float *values, size_t n) {
    kl_update_reset(optimizer, values, n);
    if (optimizer->kind != KL_FTRL) return;
    kl_update_params rule = kl_update_rule(optimizer, 1, 1);
    float curvature = sqrtf((float)optimizer->initial_accumulator) + rule.eps + rule.l2;
    for (size_t i = 0; i < n; i++)
        if (values[i] != 0) values[2 * n + i] = -values[i] * curvature - copysignf(rule.l1, values[i]);
}

/* Returns 1 - beta^count. It squares repeatedly, since pow differs between libraries. */
static double bias_correction(double beta, uint64_t count) {
    double power = 1;
    for (; count; count >>= 1) {
        /* The power is now too small to show in the result, and would soon be a slow denormal. */
        if (beta < 0x1p-60) return 1;
        if (count & 1) power *= beta;
        beta *= beta;
    }
    return 1 - power;
}

static void set_adam(kl_update_params *rule, const kl_optimizer *o, uint64_t count) {
    rule->formula = KL_FORMULA_ADAM;
    /* This correction is folded into lr and eps, which saves an operation for each weight. */
    double root_bias = sqrt(bias_correction(o->beta2, count));
    rule->lr = (float)(o->lr * root_bias / bias_correction(o->beta1, count));
    rule->eps = (float)(o->eps * root_bias);
    rule->keep1 = (float)o->beta1;
    rule->take1 = (float)(1 - o->beta1);
    rule->keep2 = (float)o->beta2;
    rule->take2 = (float)(1 - o->beta2);
    if (o->kind == KL_ADAMW) {
        rule->shrink = (float)(1 - o->lr * o->weight_decay);
        rule->shrinks = rule->decays;
        rule->decays = false;
    }
}

kl_update_params kl_update_rule(const kl_optimizer *optimizer, uint64_t count, float scale) {
    assert(count > 0);
    const kl_optimizer *o = optimizer;
    kl_update_params rule = {
        .scale = o->maximize ? -scale : scale,
        .weight_decay = (float)o->weight_decay,
        .lr = (float)(o->lr / (1 + (double)(count - 1) * o->lr_decay)),
        .eps = (float)o->eps,
        .keep1 = (float)o->momentum,
        /* SGD's first update copies the gradient into the velocity. */
        .take1 = count == 1 ? 1 : (float)(1 - o->dampening),
        .keep2 = (float)o->rho,
        .take2 = (float)(1 - o->rho),
        .momentum = (float)o->momentum,
        .l1 = (float)fabs(o->l1 * o->lr), /* This must not be -0, since the kernels compare its bits. */
        .l2 = (float)(o->l2 * o->lr),
        .decays = o->weight_decay != 0,
        .has_momentum = o->momentum != 0,
        .nesterov = o->nesterov,
        .amsgrad = o->amsgrad,
        .centered = o->centered,
    };
    switch (o->kind) {
    case KL_SGD: rule.formula = KL_FORMULA_SGD; break;
    case KL_ADAGRAD: rule.formula = KL_FORMULA_ADAGRAD; break;
    case KL_ADADELTA: rule.formula = KL_FORMULA_ADADELTA; break;
    case KL_ADAM:
    case KL_ADAMW: set_adam(&rule, o, count); break;
    case KL_RMSPROP: rule.formula = KL_FORMULA_RMSPROP; break;
    case KL_FTRL: rule.formula = KL_FORMULA_FTRL; break;
    }
    return rule;
}

void kl_update_apply(const kl_optimizer *optimizer, uint64_t count, float scale, float *values,
                     const float *gradient, size_t n) {
    kl_update_params rule = kl_update_rule(optimizer, count, scale);
    kl_kernels_chosen()->update(&rule, &values, &gradient, 1, n);
}

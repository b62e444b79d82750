/* optimizer.h: Paddle's OptimizerConfig and its formulas, which are not those of params/optimizer_step.h: the
 * rate is inside the momentum, epsilon inside the root, and the decay outside the adaptive step. */
#ifndef KL_COMPAT_PROTOCOL_OPTIMIZER_H
#define KL_COMPAT_PROTOCOL_OPTIMIZER_H

#include "base/codec.h"

/* These are numbered as in OptimizerConfig. */
enum { KL_PADDLE_SGD = 1, KL_PADDLE_ADADELTA, KL_PADDLE_ADAGRAD, KL_PADDLE_ADAM };

typedef struct {
    uint64_t kind;
    double lr, lr_slope, lr_floor; /* The rate of update t is max(lr - lr_slope * t, lr_floor). */
    double momentum, rho, beta1, beta2, epsilon, decay;
    bool nesterov;
    bool clips; /* The message asks for clipping, which Paddle's servers never did. */
} kl_paddle_optimizer;

/* Returns KL_EINVAL for a message that is malformed, or whose numbers would ruin the weights. */
kl_code kl_paddle_optimizer_read(kl_span config, kl_paddle_optimizer *out, kl_error *err);
/* Returns how many arrays of state it keeps, each as large as the weights. They start as zeros. */
size_t kl_paddle_optimizer_state_count(const kl_paddle_optimizer *optimizer);
/* Applies update number `count` (from 1) to n floats, or n doubles if `wide`. `values` is the weights, and
 * then the arrays of state. */
void kl_paddle_optimizer_apply(const kl_paddle_optimizer *optimizer, uint64_t count, bool wide, void *values,
                               const void *gradient, size_t n);

#endif

/* optimizer_settings.h: optimizer settings as part of a job. The arithmetic is in params/optimizer_step.h. */
#ifndef KL_JOB_OPTIMIZER_SETTINGS_H
#define KL_JOB_OPTIMIZER_SETTINGS_H

#include <jansson.h>

#include "base/bytes.h"
#include "kilter/optimizer.h"

/* These are in the order of the kinds. */
#define KL_OPTIMIZER_NAMES "sgd|adagrad|adadelta|adam|adamw|rmsprop|ftrl"
#define KL_SCHEDULE_NAMES "constant|linear|cosine"

const char *kl_optimizer_name(kl_optimizer_kind kind);

/* Returns KL_EINVAL, naming the field, for a value that is out of range or that the kind would ignore. */
kl_code kl_optimizer_check(const kl_optimizer *optimizer, kl_error *err);
/* How many floats of state it keeps beside each weight. */
uint32_t kl_optimizer_state_count(const kl_optimizer *optimizer);
/* Whether one can go on from the state of the other. */
bool kl_optimizers_share_state(const kl_optimizer *a, const kl_optimizer *b);

/* AdaScale makes an update `gain` times as large. The first function returns the part of the gain that goes
 * on the gradient, which keeps the optimizer's sums of squares as they would be with the starting batch. The
 * second puts the rest on the learning rate, and scales the weight decay as the gradient is scaled. */
double kl_optimizer_gradient_gain(const kl_optimizer *optimizer, double gain);
void kl_optimizer_apply_gain(kl_optimizer *optimizer, double gain);

/* Returns a new object with the kind's name and the fields that it uses, or NULL if out of memory. Reading it
 * back gives exactly the same numbers. */
json_t *kl_optimizer_to_json(const kl_optimizer *optimizer);
/* Reads and checks the settings. A field that is left out gets its default. */
kl_code kl_optimizer_from_json(const json_t *json, kl_optimizer *out, kl_error *err);
/* These write and read the settings as raw bits. The reader fails unless they pass kl_optimizer_check. */
void kl_optimizer_write(kl_buf *out, const kl_optimizer *optimizer);
kl_optimizer kl_optimizer_read(kl_reader *in);

kl_code kl_schedule_check(const kl_schedule *schedule, kl_error *err);
/* Returns the factor on the learning rate in `step`, which counts from 1. As in PyTorch, it is 1 in the first
 * step after the warm-up, and would reach `final_factor` one step after the last. It uses no libm, so it is
 * the same on every machine. */
double kl_schedule_factor(const kl_schedule *schedule, uint64_t step, uint64_t total_steps);

#endif

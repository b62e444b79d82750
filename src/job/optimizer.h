/* optimizer.h: optimizer settings as part of a job. The arithmetic is in params/optimizer_step.h. */
#ifndef KL_JOB_OPTIMIZER_H
#define KL_JOB_OPTIMIZER_H

#include <jansson.h>

#include "base/bytes.h"
#include "kilter/optimizer.h"

#define KL_OPTIMIZER_NAMES "sgd|adagrad|adadelta|adam|adamw|rmsprop|ftrl" /* in the order of the kinds */
#define KL_SCHEDULE_NAMES "constant|linear|cosine"

const char *kl_optimizer_name(kl_optimizer_kind kind);

/* KL_EINVAL, naming the field, for a value out of range or one that the kind would ignore. */
kl_code kl_optimizer_check(const kl_optimizer *optimizer, kl_error *err);
/* How many floats of state it keeps beside each weight. */
uint32_t kl_optimizer_state_count(const kl_optimizer *optimizer);

/* AdaScale makes an update `gain` times as long. The gradient is multiplied by the first function's part of
 * that, which keeps the optimizer's sums of squares as they would be with the starting batch. The second
 * gives the learning rate the rest, and the weight decay the gradient's part. */
double kl_optimizer_gradient_gain(const kl_optimizer *optimizer, double gain);
void kl_optimizer_apply_gain(kl_optimizer *optimizer, double gain);

/* Exact both ways. An object of the kind's name and the fields that it uses; NULL if out of memory. */
json_t *kl_optimizer_to_json(const kl_optimizer *optimizer);
/* Checks it. A field that is left out has its default. */
kl_code kl_optimizer_from_json(const json_t *json, kl_optimizer *out, kl_error *err);
/* As raw bits. Reading fails the reader unless the settings pass kl_optimizer_check. */
void kl_optimizer_write(kl_buf *out, const kl_optimizer *optimizer);
kl_optimizer kl_optimizer_read(kl_reader *in);

kl_code kl_schedule_check(const kl_schedule *schedule, kl_error *err);
/* What the learning rate of `step` (from 1) is multiplied by. As in PyTorch, the first step after the warm-up
 * has 1, and the last is one short of final_factor. No libm: it is the same on every machine. */
double kl_schedule_factor(const kl_schedule *schedule, uint64_t step, uint64_t total_steps);

#endif

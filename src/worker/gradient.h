/* gradient.h: adds up the gradients of one lease's slots, in the order that the slot tree fixes
 * (job/slot_tree.h). The servers finish the same tree, so the sum does not depend on who had which slots. */
#ifndef KL_WORKER_GRADIENT_H
#define KL_WORKER_GRADIENT_H

#include "base/blob.h"
#include "job/spec.h"
#include "kernels/parallel_ops.h"
#include "params/sparse_rows.h"

/* The sum of one node of the tree. Its memory is allocated when first needed, and then reused. */
typedef struct {
    uint32_t slots;
    double weight; /* The slots' share of the step's records. */
    struct {
        /* This is shared memory, which a server on this host may read until the commit. */
        kl_blob *values;
        bool present;
        bool is_difference; /* The buffer's values are to be added to it, as in async mode. */
    } * tensors;
    kl_rows *tables;
} kl_sum;

/* The sparse gradients that the current slot has been given. Usually they come in one call, with the keys
 * that were just looked up, and are summed at once. Otherwise they are listed, and summed when the slot ends.
 */
typedef struct {
    kl_rows summed;
    KL_LIST(uint64_t) keys;
    KL_LIST(float) gradients;
} kl_pending_rows;

typedef struct {
    const kl_spec *spec;
    /* These are finished nodes, the largest first. Eleven are enough for KL_MAX_SLOTS. */
    kl_sum stack[11];
    uint32_t depth;
    void *const *bases; /* The buffers before the step, as kl_gradient_add_slot was given them. */
    bool is_finite;
    bool sampled;             /* The caller sets this to have `slot_squares` computed. */
    double slot_squares;      /* The squared norm of the last slot's weighted gradient. */
    kl_pending_rows *pending; /* There is one for each table. */
    kl_distinct distinct;
    kl_rows merged_rows;
    kl_thread_pool *thread_pool;
    kl_parallel_op bulk;
} kl_gradient;

/* `thread_pool` may be NULL. The gradient must be freed even after a failure. */
kl_code kl_gradient_init(kl_gradient *gradient, const kl_spec *spec, kl_thread_pool *thread_pool,
                         kl_error *err);
void kl_gradient_free(kl_gradient *gradient);
void kl_gradient_reset(kl_gradient *gradient);
/* Gives up the memory of the dense sums until the next slot needs it. Call it only after a reset. */
void kl_gradient_release_tensors(kl_gradient *gradient);

/* Adds rows to the current slot. If `known` was made from the same keys, they are not sorted again. */
kl_code kl_gradient_add_rows(kl_gradient *gradient, uint32_t table, const uint64_t *keys, size_t count,
                             const float *rows, const kl_distinct *known, kl_error *err);
/* Adds the lease's next slot. That is `parameters`, as in kl_client_submit, the rows given since the last
 * slot, and the buffers that differ from `bases`. `bases` has a pointer for each tensor and must stay valid
 * until the next reset; it is NULL for a slot with no records. In async mode, a buffer that is not float32
 * counts only in slot 0, for which `first` is true. Buffers are averaged by `share`, the slot's share of the
 * step's records. Gradients are multiplied by `factor`, and left out if that is 0. */
kl_code kl_gradient_add_slot(kl_gradient *gradient, const float *const *parameters, void *const *bases,
                             float share, float factor, bool first, kl_error *err);
/* Finishes the sum of all the slots. *total is valid until the next reset. */
kl_code kl_gradient_total(kl_gradient *gradient, const kl_sum **total, kl_error *err);

/* Returns the squared norm of the total's parameters and rows. */
double kl_gradient_squares(const kl_gradient *gradient);

/* Returns a hash of the total and of whether it is finite, by which two workers' results are compared. */
uint64_t kl_gradient_digest(const kl_gradient *gradient);

/* Step 0 calls this in place of adding slots. It makes the initial rows of the fixed-size tables the total.
 */
kl_code kl_gradient_add_initial_rows(kl_gradient *gradient, kl_error *err);

#endif

/* gradient.h: a worker's sum of the slots of one lease, along the slot tree. */
#ifndef KL_WORKER_GRADIENT_H
#define KL_WORKER_GRADIENT_H

#include "base/blob.h"
#include "job/spec.h"
#include "kernels/parallel_ops.h"
#include "params/sparse_rows.h"

/* The sum of a node of the tree. Memory is taken when first needed, and kept. */
typedef struct {
    uint32_t slots;
    double weight; /* The slots' share of the step's records. */
    struct {
        kl_blob *values; /* in the shared memory: a server on this host may hold it until the commit */
        bool present;
        bool is_difference; /* The buffer's values are to be added to it, as in async mode. */
    } * tensors;
    kl_rows *tables;
} kl_sum;

/* What kl_client_add_rows has been given for the slot. Usually that is one call, with the keys that were just
 * looked up: it is summed at once. Anything else is listed, and summed with the slot. */
typedef struct {
    kl_rows summed;
    KL_LIST(uint64_t) keys;
    KL_LIST(float) gradients;
} kl_loose_rows;

typedef struct {
    const kl_spec *spec;
    kl_sum stack[11]; /* whole nodes, largest first: enough for KL_MAX_SLOTS */
    uint32_t depth;
    void *const *bases; /* The buffers before the step, as kl_gradient_add_slot was given them. */
    bool is_finite;
    bool sampled;         /* set by the caller, for: */
    double slot_squares;  /* of the last slot's weighted parameters and rows */
    kl_loose_rows *loose; /* one for each table */
    kl_distinct distinct;
    kl_rows merged_rows;
    kl_thread_pool *thread_pool;
    kl_parallel_op bulk;
} kl_gradient;

/* `thread_pool` may be NULL. It must be freed after a failure too. */
kl_code kl_gradient_init(kl_gradient *gradient, const kl_spec *spec, kl_thread_pool *thread_pool,
                         kl_error *err);
void kl_gradient_free(kl_gradient *gradient);
void kl_gradient_reset(kl_gradient *gradient);

/* `known` saves work if it is of the same keys. */
kl_code kl_gradient_add_rows(kl_gradient *gradient, uint32_t table, const uint64_t *keys, size_t count,
                             const float *rows, const kl_distinct *known, kl_error *err);
/* Adds the lease's next slot: `parameters` as in kl_client_submit, the rows given since the last slot, and
 * the buffers that differ from `bases` (one for each tensor, valid until the next reset; NULL for an empty
 * slot). In async mode, those that are not float32 count only if `first`, in slot 0. */
kl_code kl_gradient_add_slot(kl_gradient *gradient, const float *const *parameters, void *const *bases,
                             float weight, bool first, kl_error *err);
/* Borrows the sum of all the slots added, until the next reset. */
kl_code kl_gradient_total(kl_gradient *gradient, const kl_sum **total, kl_error *err);

/* The sum of the squares of the total's parameters and rows. */
double kl_gradient_squares(const kl_gradient *gradient);

/* A hash of the total, and of whether it is tame. */
uint64_t kl_gradient_digest(const kl_gradient *gradient);

/* In place of slots, for step 0: the initial rows of the tables of fixed size. */
kl_code kl_gradient_add_initial_rows(kl_gradient *gradient, kl_error *err);

#endif

/* parallel_ops.h: passes through more memory than a core's cache holds, shared among hands. Each element is
 * done on its own, so no bit depends on who did it. One thread at a time. */
#ifndef KL_KERNELS_PARALLEL_OPS_H
#define KL_KERNELS_PARALLEL_OPS_H

#include <stdatomic.h>

#include "base/thread_pool.h"
#include "base/util.h"

/* As memcpy, kl_vector_scale and kl_vector_scale_add. */
typedef enum { KL_PARALLEL_OP_COPY, KL_PARALLEL_OP_SCALE, KL_PARALLEL_OP_SCALE_ADD } kl_parallel_op_kind;

typedef struct {
    kl_parallel_op_kind kind;
    float scale;
    void *out;
    const void *in;
    size_t size_bytes;
} kl_parallel_range;

/* Zeroed is empty. The owner frees `stretches.at`. */
typedef struct {
    KL_LIST(kl_parallel_range) stretches;
    uint64_t size_bytes;
    atomic_bool out_of_range;
} kl_parallel_op;

/* It is done at some time until kl_parallel_op_finish returns. No other may write what this one reads or
 * writes. */
void kl_parallel_op_add(kl_parallel_op *op, kl_parallel_range range);
/* Leaves it empty, and tells whether all that was scaled was tame. `thread_pool` may be NULL. */
bool kl_parallel_op_finish(kl_parallel_op *op, kl_thread_pool *thread_pool);

#endif

/* parallel_ops.h: copies and scales of more memory than a core's cache holds, shared among a pool's threads.
 * Elements are independent, so no bit depends on the threads. One thread at a time may call. */
#ifndef KL_KERNELS_PARALLEL_OPS_H
#define KL_KERNELS_PARALLEL_OPS_H

#include <stdatomic.h>

#include "base/thread_pool.h"
#include "base/util.h"

/* These do what memcpy, kl_vector_scale and kl_vector_scale_add do. */
typedef enum { KL_PARALLEL_OP_COPY, KL_PARALLEL_OP_SCALE, KL_PARALLEL_OP_SCALE_ADD } kl_parallel_op_kind;

typedef struct {
    kl_parallel_op_kind kind;
    float scale;
    void *out;
    const void *in;
    size_t size_bytes;
} kl_parallel_range;

/* Zeroed is empty. The owner frees `ranges.at`. */
typedef struct {
    KL_LIST(kl_parallel_range) ranges;
    uint64_t size_bytes;
    atomic_bool out_of_range;
} kl_parallel_op;

/* Queues a range, which is processed at any time before kl_parallel_op_finish returns. No other range may
 * write what this one reads or writes. */
void kl_parallel_op_add(kl_parallel_op *op, kl_parallel_range range);
/* Processes the queued ranges and empties the queue. Returns whether every scaled value was within
 * KL_MAX_GRADIENT. `thread_pool` may be NULL. */
bool kl_parallel_op_finish(kl_parallel_op *op, kl_thread_pool *thread_pool);

#endif

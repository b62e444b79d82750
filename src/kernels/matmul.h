/* matmul.h: the product of two matrices, with the same bits on every CPU and any number of threads.
 *
 * Each element of the result is one chain of fused multiply-adds, in the order of k. Vectors and threads only
 * ever work on different elements, so neither can change a rounding. */
#ifndef KL_KERNELS_MATMUL_H
#define KL_KERNELS_MATMUL_H

#include "base/thread_pool.h"
#include "kernels/kernels.h"

/* It allocates nothing. `thread_pool` may be NULL. */
void kl_matmul(const kl_product *product, kl_thread_pool *thread_pool);

#endif
